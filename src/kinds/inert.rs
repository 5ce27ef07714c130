//! A no-op editor for kinds that have no resource of their own. Their steps only store the inputs.

use async_trait::async_trait;

use crate::{
    engine::{Applied, Call, Editor, Fault},
    model::{Entry, Fields},
};

pub struct Inert {
    /// The inputs that are also outputs.
    pub outputs: &'static [&'static str],
    /// The inputs that may contain a secret.
    pub secret: &'static [&'static str],
}

#[async_trait]
impl Editor for Inert {
    fn identity(&self, _: &Fields) -> Option<String> {
        None
    }

    fn payload(&self) -> &'static [&'static str] {
        self.secret
    }

    fn predict(&self, inputs: &Fields, _: &Fields) -> Fields {
        let outputs = inputs.iter().filter(|(name, _)| self.outputs.contains(&name.as_str()));
        outputs.map(|(name, value)| (name.clone(), value.clone())).collect()
    }

    async fn create(&self, _: &Entry, _: &Call) -> Result<Applied, Fault> {
        Ok(Applied::default())
    }

    async fn update(&self, _: &Entry, _: &Entry, _: &Call) -> Result<Applied, Fault> {
        Ok(Applied::default())
    }

    async fn delete(&self, _: &Entry, _: &Call) -> Result<(), Fault> {
        Ok(())
    }
}
