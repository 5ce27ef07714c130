//! Remote calls from a command to another machine's agent. They go through the store, so no
//! agent listens on a port.
//!
//! | key | written by | under the lease of | holds |
//! | --- | --- | --- | --- |
//! | `call/PLACE/ID` | the command | the command | a [`Call`], until it is taken or withdrawn |
//! | `answer/LEASE/ID` | the agent | the agent, then the command | [`Answer::Taken`], then [`Answer::Done`] |
//! | `answer/LEASE/ID/lines` | the agent | the command | a log's next lines, until they are fetched |
//! | `answer/LEASE/ID/input`, `…/output`, `…/open` | both | the command | the messages of [`exec`] |
//!
//! Taking and withdrawing both remove the call if it is still there, so only one of them happens.

pub mod exec;
pub mod logs;
pub mod monitor;
pub mod one_off;
mod relay;
mod session_key;
mod work;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::logs::LogRequest;
pub use self::{
    relay::{GRACE, Relay},
    work::{answer_call, perform},
};
use crate::{
    engine::{Fault, ProviderCall},
    kinds::{balancer, route::RouteBinding},
    model::{Address, Id},
    runtime::container::image,
    store::keys,
};

#[derive(Serialize, Deserialize)]
pub struct Call {
    pub id: Id,
    /// The caller's lease.
    pub lease: Id,
    pub order: RemoteRequest,
}

impl Call {
    pub fn answer_key(&self) -> String {
        format!("{}{}", keys::answers(self.lease), self.id)
    }

    fn key_for(&self, purpose: &str) -> String {
        format!("{}/{purpose}", self.answer_key())
    }

    fn lines_key(&self) -> String {
        self.key_for("lines")
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RemoteRequest {
    #[serde(rename = "errand")]
    ProviderCall(Box<ProviderCall>),
    /// Reads the members of a route's pool from a balancer.
    Pool {
        address: Address,
        #[serde(rename = "link")]
        binding: Box<RouteBinding>,
        limit: Duration,
    },
    /// Checks that a balancer responds.
    Ping {
        address: Address,
        spec: Box<balancer::Spec>,
        limit: Duration,
    },
    Image(Box<image::Query>),
    ListVolumes,
    RemoveVolume(String),
    Logs(LogRequest),
    Monitor(monitor::Query),
    /// Runs an operator's command. `key` is the public key for the agent's messages.
    Exec {
        address: Address,
        key: String,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    /// The agent has taken the call. Holds its latest progress note.
    Taken(Option<String>),
    Done(Result<Value, Fault>),
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;
    use serde_json::json;

    use super::*;
    use crate::engine::Reply;

    #[track_caller]
    fn assert_round_trip<T: Serialize + DeserializeOwned>(sent: &Value) {
        let parsed: T = serde_json::from_value(sent.clone()).unwrap();
        assert_eq!(serde_json::to_value(parsed).unwrap(), *sent);
    }

    /// The two sides of a call may run different releases.
    #[test]
    fn calls_and_answers_keep_their_json() {
        let limit = json!({ "secs": 5, "nanos": 0 });
        let entry = json!({ "address": "file.a", "generation": 1, "inputs": { "path": "a" } });
        let provider_call =
            |act| json!({ "errand": { "act": act, "entry": entry, "limit": limit } });
        let balancer = json!({ "kind": "builtin", "listen": "127.0.0.1:80" });
        let binding = json!({
            "balancer": balancer, "on": "edge", "service": "web", "pool": "web", "rule": { "host": null, "path": "/" },
            "drain_timeout": "30s", "members": ["127.0.0.1:8000"],
        });
        for order in [
            provider_call(json!("read")),
            provider_call(json!({ "create": { "overwrite": true, "before": "absent" } })),
            provider_call(json!({ "update": { "old": entry, "drift": [] } })),
            provider_call(json!("delete")),
            provider_call(json!("abandon")),
            json!({ "pool": { "address": "route.web[edge]", "link": binding, "limit": limit } }),
            json!({ "ping": { "address": "balancer.edge", "spec": balancer, "limit": limit } }),
            json!({ "logs": { "subject": "service.web", "cluster": null, "tail": 10, "follow": true } }),
        ] {
            assert_round_trip::<Call>(
                &json!({ "id": "00000000000000ff", "lease": "00000000000000fe", "order": order }),
            );
        }
        assert_round_trip::<Answer>(&json!({ "taken": "half done" }));
        assert_round_trip::<Answer>(&json!({ "done": { "Ok": null } }));
        for fault in ["failed", "unknown", "partway"] {
            assert_round_trip::<Answer>(&json!({ "done": { "Err": { fault: "why" } } }));
        }
        let applied =
            json!({ "outputs": {}, "private": {}, "problems": [], "found": false, "warnings": [] });
        assert_round_trip::<Reply>(&json!({ "applied": applied }));
        for left in [
            json!("nothing"),
            json!({ "running": "pid 7" }),
            json!({ "succeeded": applied }),
            json!({ "unheard": "why" }),
        ] {
            assert_round_trip::<Reply>(&json!({ "left": left }));
        }
    }
}
