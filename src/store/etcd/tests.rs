//! Runs the store suite and the etcd-specific tests against a real etcd.

use std::{
    net::TcpStream,
    process::{Child, Command, Stdio},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Access, Etcd, REVISIONS_KEPT};
use crate::{
    model::Revision,
    os::port::{self, Reservation},
    store::{Range, Shared, Store, StoreError, Txn, suite},
};

/// A single-member etcd, which is stopped when this is dropped.
pub struct Server {
    child: Child,
    folder: tempfile::TempDir,
    ports: [Reservation; 2],
}

impl Server {
    fn spawn(folder: &tempfile::TempDir, ports: &[Reservation; 2]) -> Child {
        let [client, peer] = ports.each_ref().map(|it| format!("http://127.0.0.1:{}", it.port));
        let child = Command::new("etcd")
            .args(["--listen-client-urls", &client, "--advertise-client-urls", &client])
            .args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer])
            .args(["--initial-cluster", &format!("default={peer}"), "--data-dir=data"])
            .args(["--heartbeat-interval=20", "--election-timeout=200"])
            .current_dir(folder)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        child.expect("cannot run etcd; .ci/servers installs it")
    }

    fn await_port(&self) {
        let deadline = Instant::now() + Duration::from_mins(1);
        while TcpStream::connect(("127.0.0.1", self.ports[0].port)).is_err() {
            assert!(Instant::now() < deadline, "etcd does not listen");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let ports = [(); 2].map(|()| port::reserve_free([127, 0, 0, 1].into()).unwrap());
        let server = Self { child: Self::spawn(&folder, &ports), folder, ports };
        server.await_port();
        server
    }

    fn stop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }

    fn resume(&mut self) {
        self.child = Self::spawn(&self.folder, &self.ports);
        self.await_port();
    }

    pub fn at(&self, prefix: &str) -> Etcd {
        let url = format!("etcd://127.0.0.1:{}/{prefix}?lease=8s", self.ports[0].port);
        Etcd::open(Access::parse(&url).unwrap()).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

impl suite::Backend for Server {
    fn start() -> Self {
        Self::new()
    }

    async fn connect(&self) -> Shared {
        Arc::new(self.at("stack"))
    }
}

suite::run_on!(
    #[ignore = "needs etcd"]
    Server
);

async fn put(store: &Etcd, key: &str) -> Revision {
    let txn = Txn::default().put(key.to_owned(), &1).clone();
    store.commit(Arc::new(txn)).await.unwrap().revision().unwrap()
}

fn everything() -> [Range; 1] {
    [Range::prefix("")]
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn a_stack_sees_nothing_of_one_with_a_longer_name() {
    let server = Server::new();
    put(&server.at("shop2"), "a").await;
    assert_eq!(server.at("shop").list(&everything()).await.unwrap().items, []);
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn a_watch_reports_an_outage_and_resumes_after_it() {
    let mut server = Server::new();
    let store = server.at("stack");
    let mut watch = store.watch(&everything(), put(&store, "a").await);
    server.stop();
    assert!(matches!(watch.next().await, Err(StoreError::Unreachable { .. })));
    let refused = store.commit(Arc::new(Txn::default().put("b".into(), &1).clone())).await;
    assert!(matches!(refused, Err(StoreError::Unreachable { .. })), "{refused:?}");
    server.resume();
    let revision = put(&server.at("stack"), "c").await;
    let update = loop {
        if let Ok(update) = watch.next().await {
            break update;
        }
    };
    let keys: Vec<_> = update.put.iter().map(|item| &item.key).collect();
    assert_eq!((update.revision, update.reset, keys), (revision, false, vec![&"c".to_owned()]));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd"]
async fn old_revisions_are_compacted_only_on_request_and_a_watcher_from_before_starts_over() {
    let server = Server::new();
    let url = format!("etcd://127.0.0.1:{}/asks?lease=8s&compact=true", server.ports[0].port);
    let asking = Etcd::open(Access::parse(&url).unwrap()).unwrap();
    for (store, is_compacted) in [(server.at("stack"), false), (asking, true)] {
        let early = put(&store, "a").await;
        for _ in 0..=REVISIONS_KEPT / 100 + 3 {
            futures_util::future::join_all((0..100).map(|_| put(&store, "b"))).await;
        }
        let update = store.watch(&everything(), early).next().await.unwrap();
        assert_eq!(update.reset, is_compacted);
    }
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn an_oversized_commit_is_rejected_before_it_is_sent() {
    let server = Server::new();
    let store = server.at("stack");
    let large = |size| Arc::new(Txn::default().put("a".into(), &"x".repeat(size)).clone());
    assert!(matches!(store.commit(large(2 << 20)).await, Err(StoreError::TooLarge { .. })));
    assert!(store.commit(large(store.capacity())).await.unwrap().revision().is_some());
}
