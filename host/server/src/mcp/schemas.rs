//! A named handler's entry in the list of tools. Models' APIs take only an object with properties as its schema.

use handler_host::{HandlerDescription, Json};
use serde_json::{Value, json};

const MAX_DESCRIPTION: usize = 2000;
/// The argument that holds an input which is no object.
pub(super) const WHOLE_INPUT: &str = "input";

pub(super) fn as_tool(tool: &str, handler: &HandlerDescription) -> Value {
    let declared = handler.input_schema.as_ref().and_then(|schema| schema.parse().ok());
    let mut schema = declared.filter(is_well_formed).unwrap_or(Value::Null);
    let (mut how, mut quoted) = ("the arguments", Vec::new());
    if takes_no_object(&schema) {
        move_references(&mut schema);
        schema = json!({"properties": {WHOLE_INPUT: schema}, "required": [WHOLE_INPUT]});
        how = "the argument `input`";
    } else if !schema["properties"].is_object() {
        let values = schema.get("additionalProperties").filter(|_| schema.get("$defs").is_none());
        if values.is_none() && schema.as_object().is_some_and(|keywords| keywords.keys().any(|key| key != "type")) {
            quoted.push(("input", &handler.input_schema));
        }
        schema = json!({"properties": {}, "additionalProperties": values.unwrap_or(&Value::Bool(true))});
    }
    schema["type"] = "object".into();
    // As an `outputSchema`, it would make clients refuse every result that differs, and nothing holds a handler to it.
    quoted.push(("result", &handler.output_schema));

    let own: String = handler.description.iter().flat_map(|text| text.chars()).take(MAX_DESCRIPTION).collect();
    let name = &handler.name;
    let mut text = format!("{own}\n\nCalls the handler {name} with {how} as its input, and gives its JSON result.");
    for (what, schema) in quoted {
        let schema = schema.as_ref().map(Json::as_str).filter(|schema| schema.len() <= MAX_DESCRIPTION);
        text.extend(schema.map(|schema| format!(" The {what} has this JSON Schema: {schema}")));
    }
    json!({"name": tool, "description": text.trim_start(), "inputSchema": schema})
}

/// A tool's arguments are always an object.
pub(super) fn takes_no_object(schema: &Value) -> bool {
    match (&schema["type"], schema.get("anyOf").unwrap_or(&schema["oneOf"])) {
        (Value::String(kind), _) => kind != "object",
        (Value::Array(kinds), _) => kinds.iter().all(|kind| kind != "object"),
        (_, Value::Array(choices)) => choices.iter().all(takes_no_object),
        _ => match &schema["enum"] {
            Value::Array(values) => !values.iter().any(Value::is_object),
            _ => schema.get("const").is_some_and(|value| !value.is_object()),
        },
    }
}

/// Whether the keywords that MCP itself describes have their form. A client may refuse the whole list if not.
fn is_well_formed(schema: &Value) -> bool {
    let are_schemas = |members: &Value| {
        members.as_object().is_some_and(|all| all.values().all(|it| it.is_boolean() || is_well_formed(it)))
    };
    let are_names = |names: &Value| names.as_array().is_some_and(|all| all.iter().all(Value::is_string));
    schema.is_object()
        && schema.get("properties").is_none_or(are_schemas)
        && schema.get("required").is_none_or(are_names)
}

/// Makes a schema's references to its own parts hold once it is the schema of one argument.
fn move_references(schema: &mut Value) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(move_references),
        Value::Object(members) => {
            if let Some(Value::String(target)) = members.get_mut("$ref")
                && (target == "#" || target.starts_with("#/"))
            {
                target.insert_str(1, &format!("/properties/{WHOLE_INPUT}"));
            }
            members.values_mut().for_each(move_references);
        }
        _ => {}
    }
}
