//! Fresh WebAssembly instances through the library. `wasi.py` runs this and compares it with the peers.
//!
//! It takes the example plugin's path and the seconds to measure for, and prints one JSON object for each guest.

use std::time::{Duration, Instant};

use handler_host::{Host, Json, Language, Policy, Request, Runtime};
use serde_json::json;

const ROUNDS: u32 = 5;
const ORDER: &str = r#"{"items": [{"sku": "tea", "cents": 450, "count": 2}]}"#;
const INVOICE: &str = r#"{"lines":1,"total_cents":900}"#;
const PYTHON: &str = "def handler(order):
    return {'lines': len(order['items']), 'total_cents': sum(i['cents'] * i['count'] for i in order['items'])}";
const JAVASCRIPT: &str = "const handler = ({items}) =>
    ({lines: items.length, total_cents: items.reduce((sum, i) => sum + i.cents * i.count, 0)})";

/// The time of each call that one thread makes in a round.
fn round(host: &Host, request: &Request, length: Duration) -> Vec<f64> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("cannot start a runtime");
    runtime.block_on(async {
        let (mut times, started) = (Vec::new(), Instant::now());
        while started.elapsed() < length {
            let begun = Instant::now();
            let output = host.run(request.clone()).await.into_result().expect("the call failed");
            times.push(begun.elapsed().as_secs_f64() * 1000.0);
            assert_eq!(output.as_str(), INVOICE);
        }
        times
    })
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() {
    let mut arguments = std::env::args().skip(1).filter(|argument| !argument.starts_with('-'));
    let plugin = arguments.next();
    let seconds = arguments.next().map_or(2.5, |seconds| seconds.parse().expect("the seconds are no number"));
    let length = Duration::from_secs_f64(seconds) / ROUNDS;
    let plugin = plugin.map(|path| ("plugin", Request::from_file(path, None).expect("cannot read the plugin")));
    let interpreted = [("python", Language::Python, PYTHON), ("javascript", Language::Node, JAVASCRIPT)];
    let interpreted = interpreted.map(|(name, language, source)| (name, Request::new(language, source)));
    let host = Host::builder().policy(Policy::default().with_runtime(Runtime::Wasi)).build();
    for (name, request) in interpreted.into_iter().chain(plugin) {
        let request = request.input(ORDER.parse::<Json>().expect("the order is JSON"));
        let round = || round(&host, &request, length);
        // The first call may have to assemble an engine, which takes the whole round.
        round();
        round();
        let (mut times, mut speedups) = (Vec::new(), Vec::new());
        // One thread and two take turns, so that a drift in the machine's speed touches both.
        for _ in 0..ROUNDS {
            let alone = round();
            let together = std::thread::scope(|scope| {
                let other = scope.spawn(round);
                round().len() + other.join().expect("the other thread failed").len()
            });
            speedups.push(together as f64 / alone.len() as f64);
            times.extend(alone);
        }
        println!("{}", json!({"name": name, "p50_ms": median(times), "two_threads": median(speedups)}));
    }
}
