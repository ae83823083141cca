//! The library's side of `clients.py`: calls to one reused process, back to back.
//!
//! Each line of stdin is `{python, source, inputs}`. It answers with a line of `[milliseconds, result]` for each input.

use std::convert::Infallible;
use std::time::Instant;

use handler_host::{Host, Json, Language, Request};
use serde_json::{Value, json};

async fn take_turn(host: Host, task: Value) -> Vec<Value> {
    let request = Request::new(Language::Python, task["source"].as_str().expect("a source"));
    let request = request.reuse("bench").allow_function("same");
    let mut rows = Vec::new();
    for input in task["inputs"].as_array().expect("inputs") {
        let started = Instant::now();
        let result: Value = host.call(request.clone(), input).await.expect("the call failed");
        rows.push(json!([started.elapsed().as_secs_f64() * 1000.0, result]));
    }
    rows
}

#[tokio::main]
async fn main() {
    let mut kept = None;
    for line in std::io::stdin().lines() {
        let task: Value = serde_json::from_str(&line.expect("cannot read stdin")).expect("a line is not JSON");
        let host = kept.get_or_insert_with(|| {
            let builder = Host::builder().python(task["python"].as_str().expect("a program"));
            builder.function("same", |value: Json| async { Ok::<_, Infallible>(value) }).build()
        });
        // As a task, like a server's caller: the main thread would hear of each answer at second hand.
        let rows = tokio::spawn(take_turn(host.clone(), task)).await.expect("the turn failed");
        println!("{}", Value::from(rows));
    }
}
