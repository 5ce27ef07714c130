//! Work that a command has the agent of another machine do. The two meet only in the store, so no
//! agent listens on a port.
//!
//! | key | put by | under the lease of | holds |
//! | --- | --- | --- | --- |
//! | `call/PLACE/ID` | the command | the command | a [`Call`], until it is taken or withdrawn |
//! | `answer/LEASE/ID` | the agent | the agent, then the command | [`Answer::Taken`], then [`Answer::Done`] |
//! | `answer/LEASE/ID/lines` | the agent | the command | a log's next lines, until they are fetched |
//!
//! Taking and withdrawing both remove the call if it is still there, so only one of them happens.

mod relay;
mod work;

use std::time::Duration;

pub use relay::{GRACE, Relay};
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub use work::{carry_out, perform};

use super::logs::Wanted;
use crate::{
    engine::{Errand, Fault},
    model::{Address, Id},
    providers::{balancer, route::Link},
    store::keys,
};

#[derive(Serialize, Deserialize)]
pub struct Call {
    pub id: Id,
    /// The caller's.
    pub lease: Id,
    pub order: Order,
}

impl Call {
    pub fn answer_key(&self) -> String {
        format!("{}{}", keys::answers(self.lease), self.id)
    }

    fn lines_key(&self) -> String {
        self.answer_key() + "/lines"
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Errand(Box<Errand>),
    /// What a balancer has in a route's pool.
    Pool {
        address: Address,
        link: Box<Link>,
        limit: Duration,
    },
    /// Whether a balancer answers.
    Ping {
        address: Address,
        spec: Box<balancer::Spec>,
        limit: Duration,
    },
    Logs(Wanted),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    /// With how far it has come.
    Taken(Option<String>),
    Done(Result<Value, Fault>),
}
