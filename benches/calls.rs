//! Calls through the library beside a bare spawn of the same interpreter for each call, and beside bubblewrap.
//!
//! It prints one JSON object for each way of calling. Arguments keep only the ways whose names hold one of them.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use handler_host::{Host, Json, Language, Policy, Request, Runtime, SandboxMode};
use serde_json::json;

const SUSTAINED: Duration = Duration::from_secs(3);
const GENTLE: Duration = Duration::from_secs(4);
/// Shows that a call's cost does not grow with the embedding program's memory.
const LARGE_HOST: &str = "fresh, 2 GiB host";

#[derive(Clone, Copy)]
struct Subject {
    language: Language,
    handler: &'static str,
    /// The flag, and the code after the handler, that make it a whole program.
    bare: (&'static str, &'static str),
    /// Code that prints the process's own `/proc` status.
    status: &'static str,
    /// Long enough for the last call's clean-up and the next process's start.
    pause: Duration,
}

const SUBJECTS: [Subject; 2] = [
    Subject {
        language: Language::Python,
        handler: "def handler(input): return {'sum': input['a'] + input['b']}",
        bare: ("-c", "import json, sys\nprint(json.dumps(handler(json.load(sys.stdin)), separators=(',', ':')))"),
        status: "print(open('/proc/self/status').read())",
        pause: Duration::from_millis(10),
    },
    Subject {
        language: Language::Node,
        handler: "function handler(input) { return {sum: input.a + input.b} }",
        bare: ("-e", "console.log(JSON.stringify(handler(JSON.parse(fs.readFileSync(0, 'utf8')))))"),
        status: "console.log(fs.readFileSync('/proc/self/status', 'utf8'))",
        pause: Duration::from_millis(80),
    },
];

#[derive(Clone)]
enum Way {
    Spawn(Arc<[String]>),
    Library(Host, Box<Request>),
}

impl Way {
    /// Makes one call and checks its answer. Gives the memory that the host saw it use.
    async fn call(&self, number: u64) -> Option<u64> {
        let input = json!({"a": number, "b": 1});
        let (output, memory) = match self {
            Self::Spawn(argv) => (tokio::task::block_in_place(|| spawn(argv, &input.to_string())), None),
            Self::Library(host, request) => {
                let outcome = host.run(Request::clone(request).input(Json::from(input))).await;
                let memory = outcome.usage.peak_memory_bytes;
                (outcome.into_result().expect("the call failed").to_string(), memory)
            }
        };
        assert_eq!(output.trim(), format!(r#"{{"sum":{}}}"#, number + 1));
        memory
    }
}

fn spawn(argv: &[String], input: &str) -> String {
    let mut command = Command::new(&argv[0]);
    command.args(&argv[1..]).env_clear().env("LANG", "C.UTF-8").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().unwrap_or_else(|why| panic!("cannot run {}: {why}", argv[0]));
    child.stdin.take().expect("piped").write_all(input.as_bytes()).expect("cannot send the input");
    String::from_utf8(child.wait_with_output().expect("cannot wait").stdout).expect("the output is not text")
}

/// The peak memory of a spawned program, which reports it after its work.
fn spawned_memory(argv: &[String], status: &str) -> Option<u64> {
    let mut argv = argv.to_vec();
    *argv.last_mut()? += &format!("\n{status}");
    let printed = spawn(&argv, r#"{"a": 1, "b": 1}"#);
    Some(printed.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

async fn measure(name: String, way: Way, subject: Subject) {
    for number in 0..4 {
        way.call(number).await;
    }
    let (mut times, mut memory, started) = (Vec::new(), None, Instant::now());
    while started.elapsed() < GENTLE || times.len() < 100 {
        tokio::time::sleep(subject.pause).await;
        let begun = Instant::now();
        memory = way.call(times.len() as u64).await;
        times.push(begun.elapsed().as_secs_f64() * 1000.0);
    }
    times.sort_by(f64::total_cmp);
    if let Way::Spawn(argv) = &way {
        memory = spawned_memory(argv, subject.status);
    }

    let (callers, started) = (2 * std::thread::available_parallelism().map_or(1, usize::from), Instant::now());
    let caller = |way: Way| async move {
        let mut calls = 0;
        while started.elapsed() < SUSTAINED {
            way.call(calls).await;
            calls += 1;
        }
        calls
    };
    let callers: tokio::task::JoinSet<u64> = (0..callers).map(|_| caller(way.clone())).collect();
    let rate = callers.join_all().await.iter().sum::<u64>() as f64 / started.elapsed().as_secs_f64();
    let (p50, p99) = (times[times.len() / 2], times[times.len() * 99 / 100]);
    println!("{}", json!({"name": name, "p50_ms": p50, "p99_ms": p99, "calls_per_s": rate, "memory_bytes": memory}));
}

/// The interpreter itself, so that a launcher's time counts against nobody.
async fn interpreter(language: Language) -> String {
    let source = match language {
        Language::Python => "import sys\ndef handler(input): return sys.executable",
        _ => "const handler = () => process.execPath",
    };
    let path = handler_host::execute(language.as_str(), source, &()).await.expect("cannot find the interpreter");
    path.as_str().expect("a path").to_owned()
}

fn bubblewrap(program: &str) -> Vec<String> {
    let prefix = Path::new(program).ancestors().nth(2).and_then(Path::to_str).unwrap_or("/usr");
    let mut argv = vec!["/usr/bin/bwrap", "--unshare-all", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"];
    argv.extend(["--tmpfs", "/tmp"]);
    for folder in ["/usr", "/lib", "/lib64", prefix] {
        argv.extend(["--ro-bind-try", folder, folder]);
    }
    argv.into_iter().map(str::to_owned).collect()
}

#[tokio::main]
async fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    for subject in SUBJECTS {
        let (program, (flag, rest)) = (interpreter(subject.language).await, subject.bare);
        let bare = [program.clone(), flag.into(), format!("{}\n{rest}", subject.handler)];
        let request = Request::new(subject.language, subject.handler);
        let library = |policy: Policy, request: &Request| {
            Way::Library(Host::builder().policy(policy).build(), request.clone().into())
        };
        let ways = [
            ("bare spawn", Way::Spawn(bare.clone().into())),
            ("bubblewrap", Way::Spawn([&bubblewrap(&program)[..], &bare].concat().into())),
            ("fresh", library(Policy::default(), &request)),
            (LARGE_HOST, library(Policy::default(), &request)),
            ("Landlock alone", library(Policy::default().with_sandbox(SandboxMode::Landlock), &request)),
            ("reuse", library(Policy::default(), &request.clone().reuse("bench"))),
            ("WASI", library(Policy::default().with_runtime(Runtime::Wasi), &request)),
        ];
        for (name, way) in ways {
            let ballast_bytes = if name == LARGE_HOST { 2 << 30 } else { 0 };
            let name = format!("{} {name}", subject.language);
            if wanted.is_empty() || wanted.iter().any(|part| name.contains(part)) {
                let _ballast = std::hint::black_box(vec![1_u8; ballast_bytes]);
                // As a task, like a server's caller: the main thread would hear of each answer at second hand.
                tokio::spawn(measure(name, way.clone(), subject)).await.expect("the measurement failed");
            }
            if let Way::Library(host, _) = way {
                host.shutdown().await;
            }
        }
    }
}
