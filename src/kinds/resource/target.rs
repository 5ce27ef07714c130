//! One resource's provider and schema, for the length of a call.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout_at};

use super::{
    shown::{self, Shown},
    spec::{self, INPUTS},
    stored::Stored,
};
use crate::{
    drivers::tofu::{
        config,
        plugin::{CallError, State, TypeClient},
        pool::Pool,
        schema::{Block, Schema},
        value::Value,
    },
    engine::{Applied, Call, consult::NoAnswer},
    kinds::provider::{self, Connection},
    model::{Address, Fields, Span},
};

/// A cloud takes most of an hour to create some resources. Providers have shorter limits of their
/// own.
pub const CHANGE_TIMEOUT: Duration = Duration::from_hours(1);
/// The limit for reads and plans, unless the record or the operator sets one.
const READ_TIMEOUT: Duration = Duration::from_mins(2);

pub struct Target<'a> {
    pub address: &'a Address,
    /// The entry's inputs, with their secret values.
    pub inputs: &'a Fields,
    pub connection: Connection,
    pub schema: Arc<Schema>,
    pub call: &'a Call<'a>,
}

impl From<CallError> for NoAnswer {
    fn from(error: CallError) -> Self {
        Self::Failed(error.to_string())
    }
}

pub fn no_answer(limit: Duration) -> String {
    format!("the provider did not answer within {}", Span(limit))
}

impl<'a> Target<'a> {
    pub async fn open(
        pool: &Pool,
        (address, inputs): (&'a Address, &'a Fields),
        is_data_source: bool,
        call: &'a Call<'a>,
    ) -> Result<Self, NoAnswer> {
        let provider =
            spec::provider_of(inputs).ok_or_else(|| "it names no provider".to_owned())?;
        let access = call
            .access()
            .ok_or_else(|| format!("{provider} is not applied; run `trueup apply`"))??;
        let connecting = timeout_at(call.deadline, provider::connect(pool, &provider, &access));
        let connection =
            connecting.await.map_err(|_| no_answer(call.limit))?.map_err(|why| match why {
                NoAnswer::Failed(why) => format!("{provider}: {why}").into(),
                invalid @ NoAnswer::Invalid(_) => invalid,
            })?;
        let schema = connection.installed.catalog.schema(spec::type_of(inputs), is_data_source);
        let schema = schema.map_err(|why| format!("{provider} {why}"))?;
        Ok(Self { address, inputs, connection, schema, call })
    }

    pub fn block(&self) -> &Block {
        &self.schema.block
    }

    pub fn client(&self) -> TypeClient<'_> {
        self.connection.running.plugin.of(spec::type_of(self.inputs), &self.schema)
    }

    /// Returns the configuration, in which the inputs with the dotted names in `unknown` are unknown.
    pub fn config(&self, unknown: &[String]) -> Result<Value, NoAnswer> {
        let is_unknown =
            |path: &[String], _: &str| !unknown.is_empty() && unknown.contains(&path.join("."));
        let config = config::convert(self.block(), (INPUTS, &self.inputs[INPUTS]), &is_unknown)
            .map_err(|problems| provider::mistakes(self.address, None, problems))?;
        shown::learn(&self.call.mask, self.block(), &config);
        Ok(config)
    }

    /// Runs calls that change nothing, within their time limit.
    pub async fn reading<T>(
        &self,
        calls: impl Future<Output = Result<T, NoAnswer>>,
    ) -> Result<T, NoAnswer> {
        let (limit, deadline) = match self.call.limit {
            CHANGE_TIMEOUT => (READ_TIMEOUT, self.call.deadline.min(Instant::now() + READ_TIMEOUT)),
            stated => (stated, self.call.deadline),
        };
        let done = self.connection.running.reading(deadline, Box::pin(calls)).await;
        done.unwrap_or_else(|| Err(no_answer(limit).into()))
    }

    fn program(&self) -> &str {
        &self.connection.installed.program.checksum
    }

    /// Returns the state in an entry's `private`, and whether it had to be upgraded.
    pub async fn stored(
        &self,
        client: &TypeClient<'_>,
        private: &Fields,
    ) -> Result<(State, bool), NoAnswer> {
        let stored = Stored::decrypted(private, &self.call.vault.keys)?;
        let (value, is_upgraded) = match stored.current_value(&self.schema, self.program()) {
            Some(value) => (value, false),
            // An older provider would drop what it does not know, or misread it.
            None if stored.schema_version > self.schema.version => {
                return Err("a newer version of the provider has written its state; go back to that version".to_owned().into());
            }
            None => (
                client.upgrade(stored.schema_version, stored.attributes.to_string().into()).await?,
                true,
            ),
        };
        shown::learn(&self.call.mask, self.block(), &value);
        Ok((State { value, private: stored.private_bytes() }, is_upgraded))
    }

    pub fn shown(&self, value: &Value, stored: &Fields) -> Result<Shown, String> {
        Shown::new(&self.call.mask, self.block(), value, stored)
    }

    /// Returns what an entry holds of a resource in this state. `stored` has its outputs so far.
    pub fn applied(
        &self,
        state: &State,
        stored: &Fields,
        is_tainted: bool,
    ) -> Result<Applied, String> {
        Ok(Applied {
            outputs: self.shown(&state.value, stored)?.outputs(),
            private: Stored::new(state, &self.schema, self.program())
                .encrypted(&self.call.vault.keys, is_tainted)?,
            ..Applied::default()
        })
    }
}
