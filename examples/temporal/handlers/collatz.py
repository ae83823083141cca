def handler(input: dict[str, int]) -> dict[str, int]:
    """How many steps of the Collatz sequence lead from a number to 1."""
    number, steps = input["number"], 0
    while number > 1:
        number = 3 * number + 1 if number % 2 else number // 2
        steps += 1
    return {"number": input["number"], "steps": steps}
