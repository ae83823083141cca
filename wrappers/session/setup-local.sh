# shellcheck shell=bash disable=SC2154
# Prepares a shell on the host's machine. The host passes its findings in variables that commands do not see.

__handler_python=${HANDLER_SESSION_PYTHON-} __handler_node=${HANDLER_SESSION_NODE-}

# As the system's settings, these yield to a repository's own.
[[ -e $__handler_folder/gitconfig ]] && export GIT_CONFIG_SYSTEM=${GIT_CONFIG_SYSTEM:-$__handler_folder/gitconfig}

# Cargo needs a home that it can write to. Without a network, the operator's crates are the only ones to be had.
if [[ -n ${HANDLER_SESSION_CRATES-} ]]; then
    mkdir -p "$HOME/.cargo" && ln -s "$HANDLER_SESSION_CRATES" "$HOME/.cargo/registry"
fi

unset HANDLER_SESSION_PYTHON HANDLER_SESSION_NODE HANDLER_SESSION_CRATES
