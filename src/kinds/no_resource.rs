//! A no-op editor for kinds that have no resource of their own. Their steps only store the inputs.

use std::sync::LazyLock;

use async_trait::async_trait;

use crate::{
    engine::{Applied, Call, Editor, Fault},
    model::{Entry, FieldFlags, Fields},
    schema::Schema,
};

pub struct NoResource {
    /// The inputs that are also outputs.
    pub outputs: &'static [&'static str],
    pub schema: &'static LazyLock<Schema>,
}

#[async_trait]
impl Editor for NoResource {
    fn identity(&self, _: &Fields) -> Option<String> {
        None
    }

    fn field_flags(&self, field: &str) -> FieldFlags {
        self.schema.flags(field)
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
