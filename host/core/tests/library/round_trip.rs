//! Random JSON comes back equal through both languages in both runtimes.

use handler_host::{Json, Language, Policy, Request, Runtime};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

/// JSON that keeps what `serde_json::Value` would lose: every digit of an integer, and the order of keys.
#[derive(Debug, Clone)]
enum Value {
    /// `null`, a boolean or an integer.
    Exact(String),
    Float(f64),
    Text(String),
    Array(Vec<Value>),
    Object(Vec<(String, Value)>),
}

fn value() -> impl Strategy<Value = Value> {
    let text = || prop::collection::vec(any::<char>(), 0..12).prop_map(String::from_iter);
    let near =
        |limit: i128| (-2..=2_i128, any::<bool>()).prop_map(move |(by, less)| (limit + by) * if less { -1 } else { 1 });
    let integer = prop_oneof![any::<i16>().prop_map(i128::from), near(1 << 53), near(1 << 63), any::<i128>()];
    let leaf = prop_oneof![
        prop::sample::select(&["null", "true", "false"][..]).prop_map(|word| Value::Exact(word.into())),
        integer.prop_map(|number| Value::Exact(number.to_string())),
        any::<f64>().prop_map(Value::Float),
        text().prop_map(Value::Text),
    ];
    leaf.prop_recursive(5, 60, 8, move |inner| {
        let special =
            prop::sample::select(&["__proto__", "constructor", "toJSON", "then", ""][..]).prop_map(String::from);
        // JavaScript moves keys that are array indices to the front.
        let key = prop_oneof![4 => text(), 1 => special].prop_filter("an index", |key| key.parse::<u32>().is_err());
        let members = prop::collection::hash_map(key, inner.clone(), 0..8).prop_map(|members| {
            let mut members = Vec::from_iter(members);
            members.sort_by(|(a, _), (b, _)| a.chars().rev().cmp(b.chars().rev()));
            Value::Object(members)
        });
        prop_oneof![prop::collection::vec(inner, 0..8).prop_map(Value::Array), members]
    })
}

impl Value {
    fn json(&self) -> String {
        let quote = |text: &String| serde_json::to_string(text).unwrap();
        match self {
            Self::Exact(word) => word.clone(),
            Self::Float(number) => format!("{number:e}"),
            Self::Text(text) => quote(text),
            Self::Array(items) => format!("[{}]", items.iter().map(Self::json).collect::<Vec<_>>().join(",")),
            Self::Object(members) => {
                let members: Vec<_> =
                    members.iter().map(|(key, value)| format!("{}:{}", quote(key), value.json())).collect();
                format!("{{{}}}", members.join(","))
            }
        }
    }

    /// Takes this value off the front of compact JSON. Floats and strings may be spelled in any way.
    fn take_from<'a>(&self, json: &'a str) -> Option<&'a str> {
        let string = |wanted: &str, json: &'a str| {
            let mut strings = serde_json::Deserializer::from_str(json).into_iter::<String>();
            (strings.next()?.ok()? == wanted).then(|| &json[strings.byte_offset()..])
        };
        let after = |at: usize, json: &'a str| if at == 0 { Some(json) } else { json.strip_prefix(',') };
        match self {
            Self::Exact(word) => json.strip_prefix(word.as_str()),
            Self::Float(number) => {
                let (digits, rest) = json.split_at(json.find([',', ']', '}']).unwrap_or(json.len()));
                (digits.parse() == Ok(*number)).then_some(rest)
            }
            Self::Text(text) => string(text, json),
            Self::Array(items) => (items.iter().enumerate())
                .try_fold(json.strip_prefix('[')?, |rest, (at, item)| item.take_from(after(at, rest)?))?
                .strip_prefix(']'),
            Self::Object(members) => (members.iter().enumerate())
                .try_fold(json.strip_prefix('{')?, |rest, (at, (key, value))| {
                    value.take_from(string(key, after(at, rest)?)?.strip_prefix(':')?)
                })?
                .strip_prefix('}'),
        }
    }
}

#[test]
fn random_json_survives_an_identity_handler() {
    let host = crate::wasi::builder().build();
    for runtime in [Runtime::Process, Runtime::Wasi] {
        for (language, source) in
            [(Language::Python, "def handler(x): return x"), (Language::Node, "const handler = (x) => x")]
        {
            let request = Request::new(language, source).policy(Policy::default().with_runtime(runtime));
            let config =
                Config { cases: 40, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() };
            // Many values to a call, as starting Node is slow.
            let values = prop_oneof![1 => value(), 3 => prop::collection::vec(value(), 0..40).prop_map(Value::Array)];
            let checked = TestRunner::new(config).run(&values, |value| {
                let input: Json = value.json().parse().unwrap();
                let output = host.run_blocking(request.clone().input(input)).into_result()?;
                prop_assert_eq!(value.take_from(output.as_str()), Some(""), "{} came back as {}", value.json(), output);
                Ok(())
            });
            checked.unwrap_or_else(|failure| panic!("{language} under {runtime}: {failure}"));
        }
    }
}
