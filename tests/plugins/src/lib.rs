use std::collections::BTreeMap;
use std::error::Error;
use std::hint::black_box;
use std::time::Duration;

use handler_guest::Context;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    Echo(Value),
    Fail(String),
    Panic(String),
    Print(String),
    Call { name: String, input: Value },
    Context {},
    Count {},
    Nan {},
    Env(String),
    Read(String),
    Write { path: String, text: String },
    OpenMany(String),
    Allocate { mebibytes: usize },
    Sleep { ms: u64 },
    Spin {},
    Recurse {},
}

#[derive(Serialize)]
#[serde(untagged)]
enum Answer {
    Json(Value),
    Floats(BTreeMap<&'static str, [f64; 2]>),
}

fn act(action: Action, context: &Context) -> Result<Answer, Box<dyn Error>> {
    static CALLS: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(1);
    Ok(Answer::Json(match action {
        Action::Echo(value) => value,
        Action::Fail(message) => return Err(message.into()),
        Action::Panic(message) => panic!("{message}"),
        Action::Print(text) => {
            print!("{text}");
            eprint!("{}", text.to_uppercase());
            Value::Null
        }
        Action::Call { name, input } => context.call(&name, &input)?,
        Action::Context {} => json!({"id": context.id(), "remaining_ms": context.remaining_time().as_millis() as u64}),
        Action::Count {} => CALLS.fetch_add(1, std::sync::atomic::Ordering::Relaxed).into(),
        Action::Nan {} => return Ok(Answer::Floats([("prices", [1.5, f64::NAN])].into())),
        Action::Env(name) => std::env::var(name).ok().into(),
        Action::Read(path) => std::fs::read_to_string(path)?.into(),
        Action::Write { path, text } => std::fs::write(path, text)?.into(),
        Action::OpenMany(path) => {
            std::iter::repeat_with(|| std::fs::File::open(&path)).collect::<Result<Vec<_>, _>>()?.len().into()
        }
        Action::Allocate { mebibytes } => black_box(vec![1_u8; mebibytes << 20]).len().into(),
        Action::Sleep { ms } => std::thread::sleep(Duration::from_millis(ms)).into(),
        Action::Spin {} => loop {
            black_box(());
        },
        Action::Recurse {} => depth(0).into(),
    }))
}

fn depth(so_far: u64) -> u64 {
    if black_box(true) { black_box(depth(so_far + 1)) + 1 } else { so_far }
}

handler_guest::export!(act);
