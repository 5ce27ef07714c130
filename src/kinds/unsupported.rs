//! A placeholder for kinds stored by a newer trueup, so that their entries are never lost.

use async_trait::async_trait;

use crate::{
    engine::{Applied, Call, Editor, Fault, Provider},
    model::{Entry, Fields, Observation},
};

const WHY: &str = "this version of trueup does not support that kind; upgrade trueup";

pub struct Unsupported;

#[async_trait]
impl Provider for Unsupported {
    fn inputs(&self, spec: &Fields) -> Fields {
        super::kind::own_fields(spec)
    }

    async fn read(&self, _: &Entry, _: &Call) -> Observation {
        Observation::unknown(WHY)
    }

    fn editor(&self) -> Option<&dyn Editor> {
        Some(self)
    }
}

#[async_trait]
impl Editor for Unsupported {
    fn identity(&self, _: &Fields) -> Option<String> {
        None
    }

    fn predict(&self, _: &Fields, _: &Fields) -> Fields {
        Fields::new()
    }

    async fn create(&self, _: &Entry, _: &Call) -> Result<Applied, Fault> {
        Err(WHY.to_owned().into())
    }

    async fn update(&self, _: &Entry, _: &Entry, _: &Call) -> Result<Applied, Fault> {
        Err(WHY.to_owned().into())
    }

    async fn delete(&self, _: &Entry, _: &Call) -> Result<(), Fault> {
        Err(WHY.to_owned().into())
    }
}
