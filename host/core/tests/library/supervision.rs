//! Limits and figures for calls too quick for the supervisor to sample, and for a host that has stalled.

use std::time::Duration;

use handler_host::{ErrorKind, Host, Language, Policy, Request};
use serde_json::json;

use crate::support::{eventually, is_running, kind, marker, python};

#[tokio::test]
async fn quick_calls_are_measured_each_by_itself() {
    let host = Host::new();
    for request in [python("def handler(input): return 1"), Request::new(Language::Node, "const handler = () => 1")] {
        for request in [request.clone(), request.reuse("a")] {
            for _ in 0..6 {
                let usage = host.run(request.clone()).await.usage;
                assert!(usage.cpu_ms.is_some() && usage.peak_memory_bytes > Some(1 << 20), "{usage:?}");
            }
        }
    }
    let spin = "import time\ndef handler(input):\n    while time.process_time() < input: pass";
    let cpu = async |seconds: f64| host.run(python(spin).reuse("b").input(json!(seconds))).await.usage.cpu_ms.unwrap();
    assert!(cpu(0.3).await >= 300.0);
    assert!(cpu(0.0).await < 150.0);

    let spawn = "
import subprocess, sys, time
def handler(input):
    if input:
        subprocess.run([sys.executable, '-c', 'import time\\nwhile time.process_time() < 0.3: pass'])
        time.sleep(0.2)";
    let cpu = async |child: bool| host.run(python(spawn).reuse("c").input(json!(child))).await.usage.cpu_ms.unwrap();
    assert!(cpu(true).await >= 250.0);
    let mut later = 0.0;
    for _ in 0..100 {
        later += cpu(false).await;
    }
    assert!(later > 0.0 && later < 250.0, "{later}");
}

#[tokio::test]
async fn what_quick_calls_leave_in_a_reused_process_meets_its_limits() {
    let mut policy = Policy::default().with_memory(48 << 20);
    policy.limits.processes = 8;
    for (leave, ending) in
        [("b'x' * 200_000", ErrorKind::MemoryLimit), ("os.fork() or time.sleep(60)", ErrorKind::Exited)]
    {
        let source = format!("import os, time\nleft = []\ndef handler(input): left.append({leave}); return len(left)");
        let (host, request) = (Host::new(), python(&source).policy(policy.clone()).reuse("a"));
        // The process is ended within a call, or between two, and then the next starts to count anew.
        for calls in 1.. {
            let outcome = host.run(request.clone()).await;
            if kind(&outcome) == Some(ending) {
                break;
            }
            if outcome.into_result().unwrap().parse::<u32>().unwrap() < calls {
                break;
            }
            assert!(calls < 400, "{leave} was never stopped");
        }
    }
}

#[tokio::test]
async fn the_time_limit_holds_while_the_host_is_stalled_and_not_between_calls() {
    let source = "
import os, time
calls = []
def handler(input):
    calls.append(1)
    if input: os.execv('/bin/sh', ['sh', '-c', 'sleep 300; :', input])
    return len(calls)";
    let (host, marker) = (Host::new(), marker());
    let request = python(source).policy(Policy::default().with_timeout(Duration::from_secs(3))).reuse("a");
    let count = async || host.run(request.clone().input(json!(null))).await.into_result().unwrap().to_string();
    assert_eq!(count().await, "1");
    tokio::time::sleep(Duration::from_millis(3200)).await;
    assert_eq!(count().await, "2");

    let mut call = Box::pin(host.run(request.clone().input(json!(marker))));
    tokio::select! {
        outcome = &mut call => panic!("{outcome:?}"),
        () = eventually(|| is_running(&marker)) => {}
    }
    // Nothing polls the call now.
    eventually(|| !is_running(&marker)).await;
    assert_eq!(kind(&call.await), Some(ErrorKind::Timeout));
}
