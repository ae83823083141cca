//! A plain WASI command: it knows nothing of the SDK.

use serde_json::{Value, json};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let input: Value = serde_json::from_reader(std::io::stdin().lock())?;
    eprintln!("working");
    if let Some(text) = input["print"].as_str() {
        print!("{text}");
    } else if let Some(path) = input["read"].as_str() {
        println!("{}", json!(std::fs::read_to_string(path)?));
    } else if let Some(path) = input["write"].as_str() {
        std::fs::write(path, "written")?;
        println!("null");
    } else {
        println!("{:#}", json!({"got": input}));
    }
    Ok(())
}
