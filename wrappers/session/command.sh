{ __handler_resume && \builtin :; } 2>/dev/null; \builtin eval -- "$__handler_command"
