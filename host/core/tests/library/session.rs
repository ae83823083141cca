//! Sessions through the library. The end-to-end tests cover their behaviour; these cover what only an embedder meets.

use std::time::Duration;

use handler_host::session::{Event, Exec, ExecState, Input, Sessions, Signal, Start, State};
use handler_host::{ErrorKind, Host};

use crate::support::{eventually, is_running, marker};

const LONG: Duration = Duration::from_secs(120);

fn unrecorded() -> Sessions {
    Sessions::builder(Host::new()).transcripts(None).build()
}

#[tokio::test]
async fn a_dropped_call_leaves_its_command_running_and_withdraws_one_that_has_not_started() {
    let (sessions, marker) = (unrecorded(), marker());
    let code = format!("kept=yes; sh -c 'sleep 100; : {marker}'");
    tokio::select! {
        reply = sessions.exec("a", Exec::terminal(code).wait(LONG)) => panic!("{reply:?}"),
        () = eventually(|| is_running(&marker)) => {}
    }
    let queued = sessions.exec("a", Exec::terminal("kept=no").allow_running(true).wait(LONG));
    assert!(tokio::time::timeout(Duration::from_secs(2), queued).await.is_err());
    assert_eq!(sessions.exec("a", Exec::terminal("true")).await.unwrap().state, ExecState::Busy);

    sessions.input("a", Input::Signal(Signal::INT), None).unwrap().unwrap();
    assert_eq!(sessions.exec("a", Exec::output().wait(LONG)).await.unwrap().exit_code, Some(130));
    assert_eq!(sessions.exec("a", Exec::terminal("echo $kept").wait(LONG)).await.unwrap().output, "yes\n");
    sessions.shutdown().await;
    assert_eq!(sessions.exec("a", Exec::reset()).await.unwrap_err().kind, ErrorKind::Unavailable);
}

#[tokio::test]
async fn a_start_can_force_mirror_and_name_a_target() {
    let folder = tempfile::tempdir().unwrap();
    let sessions = Sessions::builder(Host::new()).transcripts(Some(folder.path().into())).build();
    let start = Start::default().with_command("echo ran").with_mirror("all");
    for start in [start.clone(), start.clone(), start.with_force(true)] {
        sessions.start("a", start).await.unwrap();
        eventually(|| sessions.list()[0].state == State::Done).await;
    }
    let error = sessions.start("b", Start::default().with_ssh("nowhere")).await.unwrap_err();
    assert!(error.message.contains("nowhere") || error.message.contains("SSH"), "{error:?}");
    sessions.shutdown().await;
    let sessions = Sessions::builder(Host::new()).transcripts(Some(folder.path().into())).build();
    assert_eq!(sessions.lines("all", 0, 10).await.unwrap().unwrap().total, 2);
}

#[tokio::test]
async fn dropping_the_last_clone_stops_every_session() {
    let (sessions, marker) = (unrecorded(), marker());
    sessions.start("a", Start::default().with_command(format!("sh -c 'sleep 100; : {marker}'"))).await.unwrap();
    eventually(|| is_running(&marker)).await;
    drop(sessions);
    eventually(|| !is_running(&marker)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_starts_run_the_command_once() {
    let folder = tempfile::tempdir().unwrap();
    let sessions = Sessions::builder(Host::new()).transcripts(Some(folder.path().into())).build();
    let mut events = sessions.subscribe("job", None).await.unwrap();
    let starts: tokio::task::JoinSet<_> = std::iter::repeat_n(sessions.clone(), 8)
        .map(|sessions| async move { sessions.start("job", Start::default().with_command(r#"echo '{"a": 1}'"#)).await })
        .collect();
    assert!(starts.join_all().await.iter().all(Result::is_ok));

    let mut values = Vec::new();
    loop {
        match events.next().await.unwrap() {
            Event::Json { value, .. } => values.push(value.parse::<serde_json::Value>().unwrap()),
            Event::Status(status) if status.state == State::Done => break assert_eq!(status.version, 3),
            _ => {}
        }
    }
    assert_eq!(values, [serde_json::json!({"a": 1})]);
    assert_eq!(sessions.lines("job", 0, 10).await.unwrap().unwrap().lines, [r#"{"a": 1}"#]);
}

#[tokio::test]
async fn a_transcript_has_one_writer() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second] =
        [(); 2].map(|()| Sessions::builder(Host::new()).transcripts(Some(folder.path().into())).build());
    first.exec("a", Exec::terminal("echo first").wait(LONG)).await.unwrap();
    assert_eq!(second.exec("a", Exec::terminal("echo second").wait(LONG)).await.unwrap().output, "second\n");
    eventually(|| second.status("a").unwrap().transcript_error.is_some_and(|why| why.contains("another process")))
        .await;
    assert_eq!(first.lines("a", 0, 10).await.unwrap().unwrap().lines, ["first"]);
}
