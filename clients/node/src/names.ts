// The wire's names are in snake_case, and ours are in camelCase.

export function snakeCase(name: string): string {
  return name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);
}

/** A copy with its own members renamed, but not theirs. */
export function camelCased<Result>(sent: unknown): Result {
  const result: Record<string, unknown> = {};
  for (const [name, value] of Object.entries(sent as object)) {
    result[name.includes("_") ? name.replace(/_([a-z])/g, (_, letter) => letter.toUpperCase()) : name] = value;
  }
  return result as Result;
}
