//! The WASI runtime as an embedder meets it. `tests/build-plugin` builds the plugin that these use.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use handler_host::{Error, ErrorKind, Host, HostBuilder, Language, Places, Policy, Request, Runtime};
use serde_json::{Value, json};
use tokio::sync::{Notify, Semaphore};

/// Only guards against hangs.
const PATIENCE: Duration = Duration::from_secs(60);

fn tools() -> PathBuf {
    let default = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/.tools");
    std::env::var_os("HANDLER_TEST_TOOLS").map_or_else(default, PathBuf::from)
}

/// A host whose cache outlives the run, as assembling the engines is slow.
pub(crate) fn builder() -> HostBuilder {
    let mut places = Places::from_env();
    places.cache = Some(tools().join("cache/handler"));
    Host::builder().places(places).policy(wasi())
}

fn wasi() -> Policy {
    Policy::default().with_runtime(Runtime::Wasi)
}

fn plugin(action: Value) -> Request {
    let file = tools().join("plugins/test_plugin.wasm");
    Request::from_file(file, None).expect("run tests/build-plugin").input(action)
}

fn assembled(text: &str) -> Request {
    Request::new(Language::Wasm, wat::parse_str(text).unwrap())
}

async fn result(host: &Host, request: Request) -> Result<Value, Error> {
    host.run(request).await.into_result()?.parse()
}

/// The same call of a host function from every kind of guest, and from both processes.
fn callers(name: &str, input: Value) -> Vec<Request> {
    let python = Request::new(Language::Python, "def handler(i, context): return context.call(i['name'], i['input'])");
    let node = Request::new(Language::Node, "const handler = (i, context) => context.call(i.name, i.input)");
    let call = json!({"name": name, "input": input});
    let interpreted = [python, node].map(|request| request.input(call.clone()));
    let in_process = interpreted.clone().map(|request| request.policy(Policy::default()));
    interpreted.into_iter().chain(in_process).chain([plugin(json!({"call": call}))]).collect()
}

fn spinners() -> [Request; 3] {
    [
        Request::new(Language::Python, "def handler(input):\n    print('begun')\n    while True: pass"),
        Request::new(Language::Node, "function handler() { console.log('begun'); for (;;); }"),
        plugin(json!({"spin": {}})),
    ]
}

#[tokio::test]
async fn host_functions_answer_fail_and_need_a_grant_alike_in_every_guest() {
    let halve = |n: u64| async move { if n.is_multiple_of(2) { Ok(n / 2) } else { Err(format!("{n} is odd")) } };
    let host = builder().function("halve", halve).build();
    for request in callers("halve", json!(42)) {
        assert_eq!(result(&host, request.clone().allow_function("halve")).await, Ok(json!(21)));
        let refused = result(&host, request).await.unwrap_err();
        assert!(refused.message.contains("not granted"), "{refused:?}");
    }
    for request in callers("halve", json!(7)) {
        let failed = result(&host, request.allow_function("halve")).await.unwrap_err();
        assert_eq!((failed.kind, failed.message.as_str()), (ErrorKind::Exception, "7 is odd"));
    }
}

#[tokio::test]
async fn a_cancel_or_the_deadline_drops_a_host_function() {
    let (held, entered) = (Arc::new(Semaphore::new(1)), Arc::new(Notify::new()));
    let (permits, notice) = (held.clone(), entered.clone());
    let hang = move |(): ()| {
        let (permit, notice) = (permits.clone().try_acquire_owned(), notice.clone());
        async move {
            let _permit = permit?;
            notice.notify_one();
            std::future::pending::<Result<(), tokio::sync::TryAcquireError>>().await
        }
    };
    let host = builder().function("hang", hang).build();
    for request in callers("hang", Value::Null) {
        let call = host.start(request.clone().allow_function("hang"));
        entered.notified().await;
        call.canceller().cancel();
        assert_eq!(call.outcome().await.error.unwrap().kind, ErrorKind::Cancelled);
        assert_eq!(held.available_permits(), 1);
    }
    let request = plugin(json!({"call": {"name": "hang", "input": null}})).allow_function("hang");
    let timed = result(&host, request.policy(wasi().with_timeout(Duration::from_millis(100)))).await;
    assert_eq!((timed.unwrap_err().kind, held.available_permits()), (ErrorKind::Timeout, 1));
}

/// This runtime has one thread, so the other calls could never end if a busy guest kept it.
#[tokio::test]
async fn busy_guests_starve_neither_the_caller_nor_other_calls() {
    let host = builder().build();
    let quick = || Request::new(Language::Node, "const handler = (n) => n + 1").input(json!(1));
    result(&host, plugin(json!({"echo": 0}))).await.unwrap();
    let [python, node, plugin] = spinners().map(|request| host.start(request));
    let mut busy = [python, node];
    for call in &mut busy {
        assert!(call.next_log().await.unwrap().text().starts_with("begun"));
    }
    for _ in 0..10 {
        assert_eq!(result(&host, quick()).await, Ok(json!(2)));
    }
    for call in busy.into_iter().chain([plugin]) {
        call.canceller().cancel();
        let outcome = call.outcome().await;
        assert_eq!(outcome.error.unwrap().kind, ErrorKind::Cancelled);
        assert!(outcome.usage.cpu_ms.unwrap() > 0.0);
    }
}

#[tokio::test]
async fn dropping_a_call_stops_its_guest_and_removes_its_folder() {
    let temp = tempfile::tempdir().unwrap();
    let mut places = builder().build().places().clone();
    places.temp = temp.path().into();
    let host = builder().places(places).build();
    host.warm(Language::Node, Runtime::Wasi).await.unwrap();
    let source = "function handler() { require('fs').writeFileSync('x', ''); for (;;); }";
    let until_empty_is = async |wanted: bool| {
        while (temp.path().read_dir().unwrap().count() == 0) != wanted {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::select! {
        outcome = host.run(Request::new(Language::Node, source)) => panic!("{outcome:?}"),
        () = until_empty_is(false) => {}
    }
    // The guest holds the folder for as long as it runs.
    tokio::time::timeout(PATIENCE, until_empty_is(true)).await.unwrap();
}

#[tokio::test]
async fn no_call_sees_what_an_earlier_one_left_in_memory() {
    let python = "import json, random\ndef handler(input):\n    json.n = getattr(json, 'n', 0) + 1\n    return [json.n, random.random()]";
    let node = "const handler = () => [(JSON.n = (JSON.n ?? 0) + 1), Math.random()]";
    let host = builder().build();
    for request in [Request::new(Language::Python, python), Request::new(Language::Node, node)] {
        let mut draws = Vec::new();
        for _ in 0..5 {
            let answer = result(&host, request.clone()).await.unwrap();
            assert_eq!(answer[0], 1);
            assert!(!draws.contains(&answer[1]));
            draws.push(answer[1].clone());
        }
    }
    for _ in 0..5 {
        assert_eq!(result(&host, plugin(json!({"count": {}}))).await, Ok(json!(1)));
    }
}

#[tokio::test]
async fn more_calls_than_the_pool_holds_run_at_once() {
    const CALLS: usize = 80;
    let everyone = Arc::new(tokio::sync::Barrier::new(CALLS));
    let meet = move |n: usize| {
        let everyone = everyone.clone();
        async move {
            everyone.wait().await;
            Ok::<_, String>(n)
        }
    };
    let host = builder().concurrency(CALLS).function("meet", meet).build();
    let request = Request::new(Language::Node, "const handler = (n, context) => context.call('meet', n)");
    let calls: Vec<_> =
        (0..CALLS).map(|n| host.start(request.clone().input(json!(n)).allow_function("meet"))).collect();
    for (n, call) in calls.into_iter().enumerate() {
        assert_eq!(call.outcome().await.into_result().unwrap().to_string(), n.to_string());
    }
}

#[tokio::test]
async fn a_guest_waits_for_a_slow_reader_of_whole_logs() {
    let host = builder().build();
    let source = "function handler() { for (let n = 0; n < 4096; n++) console.log('x'.repeat(1023)); }";
    let mut call = host.start(Request::new(Language::Node, source).stream_whole_logs(true));
    let mut length = call.next_log().await.unwrap().bytes.len();
    tokio::time::sleep(Duration::from_millis(500)).await;
    assert_eq!(host.calls().len(), 1);
    while let Some(chunk) = call.next_log().await {
        length += chunk.bytes.len();
    }
    assert_eq!((length, call.outcome().await.ok), (4 << 20, true));
}

#[tokio::test]
async fn scripts_end_as_their_interpreters_would() {
    let host = builder().build();
    let endings = [
        (Language::Python, "import atexit\natexit.register(print, 'end')", 0, None),
        (Language::Python, "print('end')\nraise SystemExit(3)", 3, Some(ErrorKind::Exited)),
        (Language::Python, "print('end')\n1 / 0", 1, Some(ErrorKind::Exception)),
        (Language::Node, "setTimeout(() => console.log('end'), 5)", 0, None),
        (
            Language::Node,
            "process.on('exit', () => console.log('end')); process.exitCode = 3",
            3,
            Some(ErrorKind::Exited),
        ),
        (Language::Node, "console.log('end'); setTimeout(() => null.x)", 1, Some(ErrorKind::Exception)),
        (Language::Node, "console.log('end'); await new Promise(() => {})", 13, Some(ErrorKind::Exited)),
    ];
    for (language, source, code, kind) in endings {
        let outcome = host.run(Request::new(language, source).script(true)).await;
        let found = (outcome.stdout.as_str(), outcome.exit_code, outcome.error.as_ref().map(|error| error.kind));
        assert_eq!(found, ("end\n", Some(code), kind), "{source}: {outcome:?}");
    }
}

/// A preview 1 command that copies 1 KiB from `fd` to its standard output and exits with `code`.
fn preview1_copy(fd: &str, code: u8) -> Request {
    assembled(&format!(
        r#"(module
          (import "wasi_snapshot_preview1" "fd_read" (func $read (param i32 i32 i32 i32) (result i32)))
          (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
          (import "wasi_snapshot_preview1" "path_open" (func $open (param i32 i32 i32 i32 i32 i64 i64 i32 i32) (result i32)))
          (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
          (memory (export "memory") 1)
          (data (i32.const 0) "\40\00\00\00\00\04\00\00") (data (i32.const 32) "in.json")
          (func $handed_in (result i32)
            (drop (call $open (i32.const 3) (i32.const 0) (i32.const 32) (i32.const 7) (i32.const 0)
              (i64.const 2) (i64.const 0) (i32.const 0) (i32.const 16)))
            (i32.load (i32.const 16)))
          (func (export "_start")
            (drop (call $read {fd} (i32.const 0) (i32.const 1) (i32.const 4)))
            (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8)))
            (call $exit (i32.const {code}))))"#
    ))
}

#[tokio::test]
async fn a_preview1_command_reads_its_input_and_files_and_gives_its_exit_code() {
    let (host, input) = (builder().build(), json!({"a": [1]}));
    assert_eq!(result(&host, preview1_copy("(i32.const 0)", 0).input(input.clone())).await, Ok(input));
    assert_eq!(
        result(&host, preview1_copy("(call $handed_in)", 0).file_contents("in.json", "[7]")).await,
        Ok(json!([7]))
    );
    let failed = host.run(preview1_copy("(i32.const 0)", 9)).await;
    assert_eq!(
        (failed.error.unwrap().kind, failed.exit_code, failed.stdout.as_str()),
        (ErrorKind::Exited, Some(9), "{}")
    );
}

#[tokio::test]
async fn a_sleeping_preview1_command_is_stopped() {
    // One subscription, to the steady clock, ten minutes from now.
    let sleeper = assembled(
        r#"(module
          (import "wasi_snapshot_preview1" "poll_oneoff" (func $poll (param i32 i32 i32 i32) (result i32)))
          (memory (export "memory") 1)
          (func (export "_start")
            (i32.store (i32.const 16) (i32.const 1))
            (i64.store (i32.const 24) (i64.const 600_000_000_000))
            (drop (call $poll (i32.const 0) (i32.const 64) (i32.const 1) (i32.const 128)))))"#,
    );
    let outcome = builder().build().run(sleeper.policy(wasi().with_timeout(Duration::from_millis(300)))).await;
    assert_eq!(outcome.error.unwrap().kind, ErrorKind::Timeout);
    assert!(outcome.usage.cpu_ms.is_some(), "the guest's thread sleeps on");
}

#[tokio::test]
async fn webassembly_that_is_no_plugin_is_a_load_error_that_says_why() {
    let host = builder().build();
    let exporting = |name| format!(r#"(component (instance $empty) (export "{name}" (instance $empty)))"#);
    for (text, why) in [
        ("(module)", "no `_start`"),
        (r#"(module (import "env" "secret" (func)) (func (export "_start")))"#, "env::secret"),
        (r#"(module (func (export "_start") (i32.const 1)))"#, "type mismatch"),
        ("(component)", "exports neither"),
        (&exporting("handler:plugin/handler@2.0.0"), "version 2.0.0"),
        (&exporting("handler:plugin/handler@1.0.0"), "no `handle`"),
    ] {
        let error = result(&host, assembled(text)).await.unwrap_err();
        assert!(error.kind == ErrorKind::Load && error.message.contains(why), "{text}: {error:?}");
    }
}

#[tokio::test]
async fn limits_hold_for_every_memory_and_table_and_for_a_start_function() {
    let host = builder().policy(wasi().with_memory(8 << 20).with_timeout(Duration::from_millis(500))).build();
    for (parts, kind) in [
        ("(memory 200) (func $f)", ErrorKind::MemoryLimit),
        ("(memory 100) (memory 100) (func $f)", ErrorKind::MemoryLimit),
        ("(table 0 funcref) (func $f (drop (table.grow (ref.null func) (i32.const 2000000))))", ErrorKind::MemoryLimit),
        ("(func $f (loop (br 0))) (start $f)", ErrorKind::Timeout),
    ] {
        // The second call is sure to be offered the pool.
        for _ in 0..2 {
            let error = result(&host, assembled(&format!(r#"(module {parts} (export "_start" (func $f)))"#))).await;
            assert_eq!(error.unwrap_err().kind, kind, "{parts}");
        }
    }
}

#[tokio::test]
async fn the_callers_deadline_ends_the_wait_for_an_engine() {
    let cache = tempfile::tempdir().unwrap();
    let mut places = Places::from_env();
    places.cache = Some(cache.path().into());
    let host = builder().places(places).build();
    let request = Request::new(Language::Node, "const handler = () => 1");
    let hurried = request.clone().deadline(Instant::now() + Duration::from_millis(20));
    assert_eq!(result(&host, hurried).await.unwrap_err().kind, ErrorKind::Timeout);
    assert_eq!(result(&host, request).await, Ok(json!(1)));
}
