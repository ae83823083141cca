//! Folders, modules, TypeScript and typed inputs.

use handler_host::{ErrorKind, Host, Language, Request};
use serde_json::{Value, json};

#[cfg(feature = "types")]
#[tokio::test]
async fn a_folder_is_described_and_called_with_a_typed_input() {
    let folder = tempfile::tempdir().unwrap();
    let source = "from .rates import RATE\ndef price(count: int) -> int:\n    'Prices.'\n    return count * RATE";
    std::fs::write(folder.path().join("handler.py"), source).unwrap();
    std::fs::write(folder.path().join("rates.py"), "RATE = 3").unwrap();
    let (host, request) = (Host::new(), Request::from_folder(folder.path(), None).unwrap().entry("price").typed(true));

    let found = host.describe(request.clone()).await.unwrap();
    assert_eq!(found.description.as_deref(), Some("Prices."));
    assert_eq!(found.input_schema.unwrap().parse::<Value>().unwrap(), json!({"type": "integer"}));
    assert_eq!(host.call::<_, u32>(request.clone(), &2).await.unwrap(), 6);
    assert_eq!(host.call::<_, u32>(request, "2").await.unwrap_err().type_name.as_deref(), Some("InputMismatch"));
}

#[cfg(feature = "types")]
#[tokio::test]
async fn typescript_imports_the_modules_of_its_request() {
    let source = "import { Size } from './lib/size.js'; export const handler = (n: number) => Size[n]";
    let request = Request::new(Language::TypeScript, source).module("lib/size.ts", "export enum Size { S, M }");
    assert_eq!(Host::new().call::<_, String>(request, &1).await.unwrap(), "M");
}

#[tokio::test]
async fn a_shell_handler_takes_json_and_a_module_stays_within_its_root() {
    let (host, request) = (Host::new(), Request::new(Language::Shell, "cat"));
    assert_eq!(host.call::<_, Value>(request.clone(), &json!({"a": 1})).await.unwrap(), json!({"a": 1}));
    let error = host.call::<_, Value>(request.module("../x", ""), &1).await.unwrap_err();
    assert_eq!(error.kind, ErrorKind::InvalidRequest);
}
