//! The text that opens each command's help, after its one-line summary. The manual shows it too, and `docs/cli.md`
//! shows its paragraphs.
//!
//! Each text ends with [`EXAMPLES`] and then lines of shell, indented by two spaces. A paragraph is one line, which
//! clap wraps to fit the terminal.

/// Puts a command's `after_help` above its flags, where a new reader sees it first.
pub(super) const LAYOUT: &str = "{about}{after-help}\n\n{usage-heading} {usage}\n\n{all-args}";
/// The heading between a text's paragraphs and its examples.
pub(super) const EXAMPLES: &str = "Examples:\n";

pub(super) const OVERVIEW: &str = "\
A handler is a function named `handler` that takes a JSON value and returns one. By default it cannot reach your \
files, your environment variables or the network.

Examples:
  # Call a handler
  handler run --lang python -e 'def handler(n): return n + 1' --input 41
  # See whether this machine has what handlers need
  handler check
  # Read the help for one command
  handler run --help";

pub(super) const RUN: &str = "\
The file must define a function named `handler`, which takes a JSON value and returns one. The result goes to stdout, \
and whatever the handler prints goes to stderr. Each call works in a new, empty scratch folder. To let it reach your \
files or the network, use flags such as `--read` and `--net`.

Given a folder, it runs the `handler.*` file there. The call can read that folder, and gets the packages that its \
`requirements.txt`, `pyproject.toml` or `package.json` lists.

Examples:
  echo 'def handler(input): return input[\"a\"] + 1' > add.py
  handler run add.py --input '{\"a\": 1}'
  # Call it once for each line of input
  printf '{\"a\": 1}\\n{\"a\": 2}\\n' | handler run add.py --lines
  # Give the source on the command line
  handler run --lang node -e 'const handler = (n) => n * 2' --input 21";

pub(super) const DESCRIBE: &str = "\
The schemas come from a Python handler's annotations, or from the `inputSchema` and `outputSchema` that a JavaScript or \
TypeScript handler exports. The handler is loaded in a sandbox, with no network and no secrets, and is not called.

Examples:
  echo 'def main(city: str, days: int = 3) -> list[float]: ...' > forecast.py
  handler describe forecast.py --style named";

pub(super) const EXEC: &str = "\
The script can read and write the current folder, or the one that `--workspace` names. It is saved to an audit record \
before it runs. Its output and exit code become those of this command.

Examples:
  echo 'ls | wc -l > count.txt' | handler exec
  echo 'print(6 * 7)' | handler exec --lang python --timeout 10s";

pub(super) const CHECK: &str = "\
The report lists everything that is missing, and how to fix it. The exit code is 0 if nothing is missing, and 3 \
otherwise. Pass the same policy flags that your calls will use.

Examples:
  handler check
  handler check python --json";

pub(super) const SERVE: &str = "\
The server offers its own API, Dify's and E2B's sandbox APIs, and AWS Lambda's Invoke API. Callers must send its \
token. Set the token in `HANDLER_TOKEN`, or let the server generate one and save it in `server.json` in its data \
folder.

Examples:
  export HANDLER_TOKEN=$(openssl rand -hex 32)
  handler serve &
  # Once it is listening, call a handler
  curl localhost:8194/v1/run -H \"Authorization: Bearer $HANDLER_TOKEN\" \\
    -d '{\"language\": \"python\", \"source\": \"def handler(input): return 42\"}'";

pub(super) const RUNS: &str = "\
A run that is submitted to `POST /v1/runs` outlives its connection, and the server keeps its outcome. These commands \
ask the running server, so start `handler serve` first.

Examples:
  handler runs list
  handler runs show order-42";

pub(super) const RUNS_LIST: &str = "\
The list has the submitted runs, and the other calls too if the `serve.record_calls` setting is on.

Examples:
  handler runs list --state done --since 2h
  handler runs list --label flow=billing --json";

pub(super) const RUNS_SHOW: &str = "\
The run's logs and its error go to stderr. The exit code is the one that `handler run` would have given, or 124 if the \
run is not done yet.

Examples:
  handler runs show order-42 --wait 30s";

pub(super) const RUNS_CANCEL: &str = "\
Examples:
  handler runs cancel order-43";

pub(super) const SESSION: &str = "\
A session is a shell that keeps its folder, variables and background jobs between commands. Sessions live in the \
server, so start `handler serve` first.

Examples:
  handler session exec build 'export MODE=test'
  handler session exec build 'echo $MODE'
  handler session stop build";

pub(super) const SESSION_EXEC: &str = "\
The session is started if it does not exist. This command exits with the code's own exit code. It exits with 124 if \
the code is still running or waiting for input, and with 3 if the session is busy with another command.

Examples:
  handler session exec build 'mkdir -p out && cd out && pwd'
  handler session exec build --lang python 'import os; os.getcwd()'";

pub(super) const SESSION_CELL: &str = "\
The session is started if it does not exist. The cell's output is printed as it comes, and then the value of its last \
expression. Ctrl-C interrupts the cell and keeps the variables. If another cell is running, this one waits for its turn, \
but with `--wait` it is refused.

This command exits with 1 if the cell fails, and with 3 if it is refused as busy or the session has ended. It exits with \
124 if the cell passes its time limit, or is still running when `--wait` ends.

Examples:
  handler session cell notes 'prices = [3, 4, 5]'
  handler session cell notes 'sum(prices) / len(prices)'
  handler session cell notes --lang node 'await Promise.resolve(6 * 7)'";

pub(super) const SESSION_INPUT: &str = "\
Use this to answer a command that is waiting for input, or to interrupt one. To see what the command prints next, use \
`handler session output`.

Examples:
  handler session exec build 'read -p \"Name? \" name; echo \"Hello, $name\"'
  handler session input build Ada
  handler session output build
  # Interrupt the running command, as Ctrl-C does
  handler session input build --signal INT";

pub(super) const SESSION_OUTPUT: &str = "\
Use this when `handler session exec` has returned before its command ended. The exit code is the command's own, or 124 \
if the command is still running or waiting for input.

Examples:
  handler session exec build --wait 1s 'sleep 3; echo finished'
  handler session output build";

pub(super) const SESSION_START: &str = "\
If a session of this name is running or has finished, it is left alone, so a retry never runs a command twice. It is \
replaced if its command or SSH target differs, if it was stopped or failed to start, or if you pass `--force`.

Examples:
  handler session start build
  # Run one command in the background, in place of a shell
  handler session start clock 'while sleep 1; do date; done'";

pub(super) const SESSION_RESET: &str = "\
The old shell is stopped, along with everything that it started. The session's transcript is kept.

Examples:
  handler session reset build";

pub(super) const SESSION_ATTACH: &str = "\
What you type goes to the session, and you see its output as it happens. Press Ctrl-] to detach, which leaves the \
session running.

Examples:
  handler session start build
  handler session attach build";

pub(super) const SESSION_LOG: &str = "\
A transcript is the saved output of a session, and is kept after the session ends. Blank lines are not printed or \
counted.

Examples:
  handler session log build
  # Print the last 20 lines
  handler session log build --offset -20";

pub(super) const SESSION_LIST: &str = "\
Examples:
  handler session list";

pub(super) const SESSION_STOP: &str = "\
Examples:
  handler session stop build";

pub(super) const WORKER: &str = "\
The worker polls a Temporal task queue and serves one activity, `run_handler`. The activity's argument is the same \
request that `handler serve` takes at `/v1/run`, and its result is the handler's result.

Examples:
  handler worker --temporal localhost:7233 --task-queue handlers";

pub(super) const MCP: &str = "\
Add this command to the servers of your MCP client, which starts it and talks to it over stdin and stdout. The tools \
work in the folder that `--workspace` names, or else in the current folder.

Examples:
  handler mcp --workspace ~/project
  # Give the agent's scripts and handlers two packages
  handler mcp --workspace ~/project --with openpyxl --with npm:lodash";

pub(super) const AGENT: &str = "\
The model writes a script, the script runs as it would under `handler exec`, and the model is told what happened. \
This repeats until the model says that it is done. There is no default model, so choose one with `--url` and \
`--model`, or with `--command`.

Examples:
  # Use a local model, and approve each script before it runs
  handler agent --url http://127.0.0.1:8080/v1 --model my-model --ask \\
    'Count the rows of sales.csv'";

pub(super) const WARM: &str = "\
With `--runtime wasi`, Python and JavaScript each run on a WebAssembly engine, which is built once and then cached. \
Without this command, the first call in each language waits for that build.

Examples:
  handler warm
  handler warm node --cache-dir ./cache";

pub(super) const CACHE: &str = "\
The PyPI or npm packages that a handler needs are installed together, as one set. Later calls that need the same \
packages use the cached set.

Examples:
  handler cache list
  handler cache prune --older-than 30d";

pub(super) const CACHE_LIST: &str = "\
Examples:
  handler cache list";

pub(super) const CACHE_PRUNE: &str = "\
Examples:
  # Remove the sets that have not been used for 30 days
  handler cache prune --older-than 30d";

pub(super) const CACHE_ADD: &str = "\
Use this so that a handler's first call does not wait for its packages.

Examples:
  printf '# /// script\\n# dependencies = [\"jinja2\"]\\n# ///\\n' > page.py
  handler cache add page.py";

pub(super) const WRAPPER: &str = "\
A wrapper is the code that loads a handler and calls it. The printed file needs only the interpreter. It applies no \
sandbox and no limits.

Examples:
  handler wrapper python > wrapper.py
  echo '{\"source\": \"def handler(n): return n + 1\", \"input\": 41}' |
    python3 wrapper.py";

pub(super) const COMPLETIONS: &str = "\
Examples:
  mkdir -p ~/.local/share/bash-completion/completions
  handler completions bash > ~/.local/share/bash-completion/completions/handler";

pub(super) const MAN: &str = "\
Examples:
  # Read one page
  handler man run | man -l -
  # Install every page
  handler man --dir ~/.local/share/man/man1";
