//! Completes a plan by asking the kinds that plan their own changes. See [`super::consult`].

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};

use super::{
    Limits,
    caller::Caller,
    consult::{NoAnswer, Question},
    plan::{Plan, PlanError, plan_from},
    provider::Providers,
    resolve,
};
use crate::{model::Address, secrets::Vault, store::State};

/// Answers the questions of `plan`, which was made from `state` and `scope`, and those that follow
/// from the answers.
pub async fn answer_questions(
    mut plan: Plan,
    (state, scope): (&State, &BTreeSet<Address>),
    providers: &dyn Providers,
    (vault, limits): (&Vault, Limits),
) -> Result<Plan, PlanError> {
    let cancel = &tokio_util::sync::CancellationToken::new();
    while !plan.questions.is_empty() {
        let Plan { questions, mut answers, policy, steps } = plan;
        drop(steps);
        let ask = |question: Question| async move {
            let provider = providers.provider(question.address.kind());
            let record = state.records.get(&question.address).map(|it| &it.value);
            let limit = limits.timeout_for(provider, record, None);
            let secrets =
                resolve::secrets_around(state, record.iter().flat_map(|it| &it.dependencies));
            let caller = Caller { secrets, ..Caller::new(provider, vault, limit, cancel) };
            let answer = caller.consult(&question).await;
            (question.address.clone(), (question, answer))
        };
        answers.extend(
            stream::iter(questions)
                .map(ask)
                .buffer_unordered(limits.parallel)
                .collect::<Vec<_>>()
                .await,
        );
        let mistakes: BTreeSet<_> = (answers.values())
            .filter_map(
                |(_, answer)| {
                    if let Err(NoAnswer::Invalid(all)) = answer { Some(all) } else { None }
                },
            )
            .flatten()
            .cloned()
            .collect();
        if !mistakes.is_empty() {
            return Err(PlanError::Invalid(mistakes.into_iter().collect()));
        }
        plan = plan_from(state, providers, scope, policy, answers)?;
    }
    Ok(plan)
}
