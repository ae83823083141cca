//! Scripts and artifacts, in what only the library offers.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use handler_host::workspace::{Script, Workspace};
use handler_host::{ErrorKind, Host, HostBuilder, Language, Places, Policy};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{eventually, is_running, marker};

struct Fixture {
    workspace: Workspace,
    root: TempDir,
}

impl Fixture {
    fn new(builder: HostBuilder) -> Self {
        let (root, mut places) = (tempfile::tempdir().unwrap(), Places::from_env());
        places.data = Some(root.path().join("data"));
        std::fs::create_dir(root.path().join("work")).unwrap();
        let policy = Policy::default().with_workspace(root.path().join("work"));
        Self { workspace: Workspace::open(&builder.places(places).build(), policy).unwrap(), root }
    }

    fn record(&self, name: &str) -> PathBuf {
        self.root.path().join("data/workspaces").read_dir().unwrap().next().unwrap().unwrap().path().join(name)
    }

    fn endings(&self) -> Vec<String> {
        let log = std::fs::read_to_string(self.record("audit.jsonl")).unwrap();
        let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        lines.filter_map(|line| Some(line["ending"].as_str()?.to_owned())).collect()
    }
}

#[tokio::test]
async fn the_callers_deadline_wins_if_it_is_earlier() {
    let fixture = Fixture::new(Host::builder());
    let script = |deadline| Script::shell("touch ran; sleep 200").timeout(Duration::from_secs(200)).deadline(deadline);
    assert_eq!(fixture.workspace.run(script(Instant::now())).await.unwrap_err().kind, ErrorKind::Timeout);
    assert!(!fixture.workspace.path().join("ran").exists());

    let report = fixture.workspace.run(script(Instant::now() + Duration::from_secs(5))).await.unwrap();
    assert_eq!((report.error.unwrap().kind, report.exit_code), (ErrorKind::Timeout, None));
    assert!(report.wall_ms < 100_000.0);
    assert_eq!(report.changed, ["ran"]);
}

#[tokio::test]
async fn dropping_a_script_kills_it_and_is_recorded() {
    let (fixture, marker) = (Fixture::new(Host::builder()), marker());
    drop(fixture.workspace.save(Script::shell("true")).await.unwrap());
    let script = Script::shell(format!("setsid sh -c 'sleep 200; : {marker}' & wait"));
    let running = fixture.workspace.save(script).await.unwrap().start();
    eventually(|| is_running(&marker)).await;
    drop(running);
    eventually(|| fixture.endings() == ["cancelled", "cancelled"]).await;
    assert!(!is_running(&marker));
}

#[tokio::test]
async fn scripts_queue_for_the_hosts_slots_and_a_torn_line_spoils_no_other() {
    let fixture = Fixture::new(Host::builder().concurrency(1));
    let run = || fixture.workspace.run(Script::shell("mkdir held && sleep 0.2 && rmdir held"));
    run().await.unwrap();
    let log = std::fs::read_to_string(fixture.record("audit.jsonl")).unwrap();
    std::fs::write(fixture.record("audit.jsonl"), log + r#"{"torn"#).unwrap();
    let (one, other) = tokio::join!(run(), run());
    assert_eq!([one.unwrap().exit_code, other.unwrap().exit_code], [Some(0); 2]);
    let log = std::fs::read_to_string(fixture.record("audit.jsonl")).unwrap();
    assert_eq!(log.lines().filter(|line| serde_json::from_str::<Value>(line).is_ok()).count(), 6);
}

#[tokio::test]
async fn a_host_that_refuses_execution_saves_nothing() {
    let fixture = Fixture::new(Host::builder().refuse_execution("no"));
    for script in [Script::python("1"), Script::shell("true").runner("sh")] {
        assert_eq!(fixture.workspace.run(script).await.unwrap_err().kind, ErrorKind::Denied);
    }
    assert!(!fixture.root.path().join("data").exists());
}

#[tokio::test]
async fn packages_that_a_script_may_not_have_are_refused_before_it_is_saved() {
    let fixture = Fixture::new(Host::builder());
    let declares = Script::python("# /// script\n# dependencies = ['a']\n# ///\n1");
    assert_eq!(fixture.workspace.clone().with_install(false).run(declares).await.unwrap_err().kind, ErrorKind::Denied);
    let with = |language| Script::shell("true").package(language, "a");
    for script in [with(Language::Wasm), with(Language::Python).runner("sh")] {
        assert_eq!(fixture.workspace.run(script).await.unwrap_err().kind, ErrorKind::InvalidRequest);
    }
    assert!(!fixture.root.path().join("data").exists());
}

#[tokio::test]
async fn artifacts_registered_at_once_are_all_listed_and_a_newer_list_is_left_alone() {
    let fixture = Fixture::new(Host::builder());
    let names: Vec<_> = (0..16).map(|number| format!("{number}.txt")).collect();
    names.iter().for_each(|name| std::fs::write(fixture.workspace.path().join(name), name).unwrap());
    futures_util::future::try_join_all(names.iter().map(|name| fixture.workspace.register_artifact(name)))
        .await
        .unwrap();
    assert_eq!(fixture.workspace.artifacts().await.unwrap().len(), 16);

    let newer = r#"{"version": 2, "artifacts": {}}"#;
    std::fs::write(fixture.record("artifacts.json"), newer).unwrap();
    assert!(fixture.workspace.register_artifact("0.txt").await.unwrap_err().message.contains("version 2"));
    assert_eq!(std::fs::read_to_string(fixture.record("artifacts.json")).unwrap(), newer);
}
