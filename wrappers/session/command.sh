{ __handler_resume && \builtin :; } 2>/dev/null; \builtin eval -- "$__handler_command"
# Sourced for each command, so that `return` and a failure under `set -e` have a file to leave. The code stands on
# the first line because Bash counts a command's lines from there.
