//! Warm parents, spares and `reuse`.

use std::collections::HashSet;
use std::time::Duration;

use handler_host::{ErrorKind, Host, HostBuilder, Language, Places, Policy, Request, SandboxMode};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{eventually, is_running, kind, python};

const COUNTER: &str =
    "calls = []\ndef handler(input):\n    calls.append(1)\n    assert input != 'fail'\n    return len(calls)";

/// A builder whose scratch folders go in a temp dir of its own.
fn isolated() -> (HostBuilder, TempDir) {
    let (mut places, temp) = (Places::from_env(), tempfile::tempdir().unwrap());
    places.temp = temp.path().into();
    (Host::builder().places(places), temp)
}

async fn value(host: &Host, request: Request) -> Value {
    host.run(request).await.into_result().unwrap().parse().unwrap()
}

#[tokio::test]
async fn a_fresh_process_keeps_nothing_of_the_last_call() {
    let source = "
import decimal, os, random, sys, tempfile
def handler(input):
    seen = [hasattr(decimal, 'mark'), os.environ.get('ONCE'), os.listdir(), os.listdir(os.environ['HOME'])]
    decimal.mark = open(os.path.expanduser('~/mark'), 'w')
    return [seen, random.random(), os.getcwd(), tempfile.gettempdir()]";
    let host = Host::builder().preload("decimal").preload("random").preload("tempfile").build();
    value(&host, python(source).policy(Policy::default().with_secret("ONCE", "a secret"))).await;
    let mut varied = HashSet::new();
    for _ in 0..6 {
        let answer = value(&host, python(source)).await;
        assert_eq!(answer[0], json!([false, null, [], []]));
        varied.extend((1..4).map(|index| answer[index].to_string()));
    }
    assert_eq!(varied.len(), 18);
}

#[tokio::test]
async fn preloaded_modules_are_loaded_and_a_missing_one_is_named() {
    let request = python("import sys\ndef handler(input): return 'fractions' in sys.modules");
    assert_eq!(value(&Host::new(), request.clone()).await, false);
    assert_eq!(value(&Host::builder().preload("fractions").build(), request.clone()).await, true);
    let error = Host::builder().preload("no_such_module").build().run(request).await.error.unwrap();
    assert!(error.kind == ErrorKind::Unavailable && error.message.contains("no_such_module"), "{error:?}");
}

#[tokio::test]
async fn threads_are_forgotten_in_a_handlers_own_fork() {
    let source = "
import os, threading, time
def handler(input):
    threading.Thread(target=time.sleep, args=[60], daemon=True).start()
    child = os.fork() or os._exit(threading.active_count())
    return [threading.active_count(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]";
    assert_eq!(value(&Host::new(), python(source)).await, json!([2, 1]));
}

#[tokio::test]
async fn reuse_needs_the_same_key_source_and_policy_and_ends_at_a_failure() {
    let (host, request) = (Host::new(), python(COUNTER).reuse("a"));
    assert_eq!((value(&host, request.clone()).await, value(&host, request.clone()).await), (json!(1), json!(2)));
    for other in [
        python(COUNTER),
        python(COUNTER).reuse("b"),
        python(&format!("{COUNTER}\n")).reuse("a"),
        request.clone().policy(Policy::default().with_env("OTHER", "1")),
    ] {
        assert_eq!(value(&host, other).await, 1);
    }
    assert_eq!(value(&host, request.clone()).await, 3);
    assert_eq!(kind(&host.run(request.clone().input(json!("fail"))).await), Some(ErrorKind::Exception));
    assert_eq!(value(&host, request).await, 1);
}

#[tokio::test]
async fn a_dead_warm_parent_is_replaced() {
    // Unconfined, a handler can name the parent that this test's host started: its holder's parent.
    let source = "
import os
def handler(input):
    parent = int(open(f'/proc/{os.getppid()}/stat').read().rsplit(')')[-1].split()[1])
    assert b'_handler_parent' in open(f'/proc/{parent}/cmdline', 'rb').read()
    if input: os.kill(parent, 9)
    return parent";
    let host = Host::builder().policy(Policy::default().with_sandbox(SandboxMode::Off)).spares(1).build();
    let first = value(&host, python(source).input(json!(true))).await;
    for _ in 0..4 {
        assert_eq!(value(&host, python(COUNTER)).await, 1);
    }
    assert_ne!(value(&host, python(source).input(json!(false))).await, first);
}

#[tokio::test]
async fn idle_processes_expire_and_leave_nothing() {
    let (builder, temp) = isolated();
    let host = builder.idle_timeout(Duration::from_secs(2)).spares(2).build();
    value(&host, Request::new(Language::Node, "const handler = () => 1").reuse("a")).await;
    assert_eq!(host.load().reusable_processes, 1);
    eventually(|| host.load().spare_processes == 2).await;
    eventually(|| temp.path().read_dir().unwrap().next().is_none()).await;
    assert_eq!((host.load().pools, host.load().reusable_processes), (0, 0));
    assert!(!is_running(temp.path().to_str().unwrap()));
    assert_eq!(value(&host, python(COUNTER)).await, 1);
}

#[tokio::test]
async fn dropping_the_host_leaves_nothing() {
    let (builder, temp) = isolated();
    let host = builder.build();
    value(&host, python(COUNTER).reuse("a")).await;
    assert!(is_running(temp.path().to_str().unwrap()));
    drop(host);
    eventually(|| temp.path().read_dir().unwrap().next().is_none()).await;
    assert!(!is_running(temp.path().to_str().unwrap()));
}

#[tokio::test]
async fn a_granted_folder_that_was_replaced_is_seen_anew() {
    let (host, outer) = (Host::new(), tempfile::tempdir().unwrap());
    let folder = outer.path().join("data");
    let request = python("def handler(input): return open(input).read()").input(json!(folder.join("f")));
    for text in ["one", "two", "three"] {
        std::fs::create_dir(&folder).unwrap();
        std::fs::write(folder.join("f"), text).unwrap();
        assert_eq!(value(&host, request.clone().policy(Policy::default().allow_read(&folder))).await, text);
        std::fs::remove_dir_all(&folder).unwrap();
    }
}
