//! Cells and kept sandboxes through the library. The end-to-end tests cover what the server offers of them.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use handler_host::session::{Cell, CellEvent, Command, ExecState, Sandbox, SandboxOptions, Sessions};
use handler_host::{ErrorKind, Host, Json, Language};
use tokio::sync::Barrier;

use crate::support::{eventually, is_running, marker};

fn sessions() -> Sessions {
    Sessions::builder(Host::new()).transcripts(None).max_sessions(2).build()
}

async fn text(sandbox: &Sandbox, cell: Cell) -> String {
    let reply = sandbox.start_cell(cell).await.unwrap().reply().await;
    reply.text.clone().unwrap_or_else(|| panic!("{reply:?}"))
}

#[tokio::test]
async fn a_cell_calls_its_callers_functions_at_once_and_only_its_own() {
    let (sessions, both) = (sessions(), Arc::new(Barrier::new(2)));
    let meet = move |input: Json| {
        let both = both.clone();
        async move {
            both.wait().await;
            Ok::<_, Infallible>(input)
        }
    };
    let code = "from concurrent.futures import ThreadPoolExecutor\nkept = meet\nlist(ThreadPoolExecutor(2).map(meet, [2**70, 1]))";
    let reply = sessions.cell("a", Cell::python(code).function("meet", meet)).await.unwrap();
    assert_eq!(reply.value.as_ref().map(Json::as_str), Some("[1180591620717411303424,1]"), "{reply:?}");
    let error = sessions.cell("a", Cell::python("kept(1)")).await.unwrap().error.unwrap();
    assert!(error.message.contains("not granted"), "{error:?}");

    let refuse = async |_: Json| Err::<(), _>("out of stock");
    let cell = Cell::node("try { await order('A-1') } catch (error) { console.log(error.message) }");
    assert!(sessions.cell("a", cell.function("order", refuse)).await.unwrap().stdout.contains("out of stock"));
    sessions.shutdown().await;
}

#[tokio::test]
async fn cells_run_in_order_and_dropping_one_interrupts_it() {
    let sessions = sessions();
    let sandbox = sessions.sandbox(SandboxOptions::default()).await.unwrap();
    let long =
        sandbox.start_cell(Cell::python("import time\nseen = []\nprint('asleep')\ntime.sleep(200)")).await.unwrap();
    let mut queued = Vec::new();
    for number in 0..5 {
        queued.push(sandbox.start_cell(Cell::python(format!("seen.append({number})"))).await.unwrap());
    }
    queued[2].interrupt();
    assert_eq!(long.next().await, Some(CellEvent::Started(1)));
    assert_eq!(long.next().await, Some(CellEvent::Stdout("asleep\n".into())));
    drop(long);
    assert_eq!(text(&sandbox, Cell::python("seen")).await, "[0, 1, 3, 4]");
    assert_eq!(queued.remove(2).reply().await.error.unwrap().kind, ErrorKind::Cancelled);

    let context = sandbox.default_context(Language::Python).unwrap();
    context.restart().await;
    assert_eq!(text(&sandbox, Cell::python("'seen' in dir()")).await, "False");
    context.close().await;
    assert_eq!(context.start_cell(Cell::python("1")).await.unwrap_err().type_name.as_deref(), Some("NotFound"));
}

#[tokio::test]
async fn a_sandbox_ends_with_its_last_handle_or_its_lifetime_and_frees_its_place() {
    let (sessions, marker) = (sessions(), marker());
    let [dropped, expiring] = [(); 2].map(|()| sessions.sandbox(SandboxOptions::default()));
    let (dropped, expiring) = (dropped.await.unwrap(), expiring.await.unwrap());
    assert_eq!(sessions.sandbox(SandboxOptions::default()).await.unwrap_err().kind, ErrorKind::Overloaded);
    assert_eq!(sessions.cell("a", Cell::python("1")).await.unwrap_err().kind, ErrorKind::Overloaded);

    let process = dropped.spawn(Command::new("sh").arg("-c").arg(format!("sleep 100; : {marker}"))).await.unwrap();
    assert!(is_running(&marker));
    drop(dropped);
    assert_eq!(process.wait().await.unwrap_err().type_name.as_deref(), Some("SandboxEnded"));
    eventually(|| !is_running(&marker)).await;

    let cell = expiring.start_cell(Cell::python("import time\nprint('asleep')\ntime.sleep(200)")).await.unwrap();
    while !matches!(cell.next().await.unwrap(), CellEvent::Stdout(_)) {}
    expiring.set_lifetime(Duration::from_millis(10));
    let reply = cell.reply().await;
    assert_eq!((reply.state, reply.state_lost, expiring.ending()), (ExecState::Ended, true, Some("its time ran out")));
    expiring.ended().await;
    assert_eq!(expiring.stat("~").await.unwrap_err().type_name.as_deref(), Some("SandboxEnded"));
    let last = sessions.sandbox(SandboxOptions::default()).await.unwrap();
    sessions.shutdown().await;
    assert!(last.ending().is_some());
}

/// Gives all of its output.
async fn shell(sandbox: &Sandbox, line: &str) -> String {
    let (process, mut output) = (sandbox.spawn(Command::new("sh").arg("-c").arg(line)).await.unwrap(), String::new());
    while let Some(chunk) = process.next_output().await {
        output += &chunk.text();
    }
    output
}

#[tokio::test]
async fn a_move_between_mounts_keeps_modes_and_times_and_loses_nothing_when_it_fails() {
    let sessions = sessions();
    let sandbox = sessions.sandbox(SandboxOptions::default()).await.unwrap();
    let made = "mkdir -m 700 a; echo one > a/f; touch -d @1000 a/f; mkdir b; mkfifo b/pipe; echo kept > same";
    assert_eq!(shell(&sandbox, made).await, "");
    sandbox.rename("a", "/workspace/a").await.unwrap();
    let (folder, file) = (sandbox.stat("/workspace/a").await.unwrap(), sandbox.stat("/workspace/a/f").await.unwrap());
    assert_eq!((folder.mode, file.size, file.modified), (0o700, 4, UNIX_EPOCH + Duration::from_secs(1000)));
    assert!(sandbox.stat("a").await.is_err());

    sandbox.rename("b/pipe", "/workspace/a/f").await.unwrap_err();
    sandbox.rename("b", "/workspace/b").await.unwrap_err();
    assert_eq!(shell(&sandbox, "ls -A /workspace; cat /workspace/a/*").await, "a\none\n");
    let other_name = shell(&sandbox, r#"printf %s "$TMPDIR/../home/same""#).await;
    sandbox.rename("same", &other_name).await.unwrap();
    assert_eq!(shell(&sandbox, "cat same").await, "kept\n");
}

#[tokio::test]
async fn a_file_that_is_being_replaced_is_read_whole() {
    let sessions = sessions();
    let sandbox = sessions.sandbox(SandboxOptions::default()).await.unwrap();
    shell(&sandbox, "head -c 5000 /dev/zero > large; echo small > small; cp small file").await;
    let swap = "import os\nwhile True:\n for name in 'large', 'small': os.link(name, 'new'); os.replace('new', 'file')";
    let _swapping = sandbox.start_cell(Cell::python(swap)).await.unwrap();
    for _ in 0..300 {
        let (mut reader, mut bytes) = (sandbox.read_file("file").await.unwrap(), Vec::new());
        while let Some(more) = reader.next().await.unwrap() {
            bytes.extend(more);
        }
        assert!(bytes == [0; 5000] || bytes == b"small\n", "{} bytes", bytes.len());
    }
}

#[tokio::test]
async fn a_command_says_that_one_of_its_processes_was_killed_for_its_memory() {
    let sessions = sessions();
    let mut policy = sessions.policy();
    policy.limits.memory = 100 << 20;
    let sandbox = sessions.sandbox(SandboxOptions::default().policy(policy)).await.unwrap();
    let output = shell(&sandbox, "python3 -c 'import time; held = b\"x\" * 300_000_000; time.sleep(30)' | cat").await;
    assert!(output.contains("handler: a process was killed, because the sandbox used more than"), "{output}");
    assert_eq!(shell(&sandbox, "echo alive").await, "alive\n");
    let long = sandbox.spawn(Command::new("true").arg("x".repeat(128 << 10))).await;
    assert!(long.is_err_and(|error| error.message.contains("128 KiB")));
}
