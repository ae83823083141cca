def handler(input: dict[str, str]) -> dict[str, str]:
    return {"greeting": f"Hello, {input.get('name', 'world')}!"}
