# shellcheck shell=bash
# The start-up file of a session's interactive Bash. Requests arrive on descriptor 3 and reports leave on 4.
#
# Between commands the shell is parked in PROMPT_COMMAND, where it reads requests. So no command passes through the
# terminal, and no prompt or echo mixes with the output. It goes on to its prompt only when somebody types.
#
#   request                                                           report
#   TOKEN run|python|node ID BYTES ascii|bytes, then that many bytes  started ID
#   TOKEN prompt                                                      prompt TYPED
#   TOKEN prompt-if-typed                                             prompt 1, or parked
#   TOKEN discard, which drops unread keys                            parked
#   TOKEN exit
#   whenever the shell parks                                          ready MARK ID STATUS BACKGROUND
#
# Each `ready` is followed by a numbered mark on the terminal, which tells the host that it has all earlier output.

if ((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] < 404)); then
    echo "a session needs Bash 4.4 or later, and this is $BASH_VERSION" >&2
    exit 127
fi

exec 250<&3 251>&4 252>&1 3<&- 4>&-
__handler_folder=${BASH_SOURCE[0]%/*}
__handler_token=$HANDLER_SESSION
__handler_mark=0 __handler_id=0 __handler_status=0 __handler_options='' __handler_stage=prompt

PS1='\w\$ '
# shellcheck source=/dev/null
. "$__handler_folder/setup.sh" 250<&- 251>&- 252>&-
__handler_path=$PATH
unset HISTFILE MAILCHECK
set +H

# Notes how a command ended, and suspends the options that would trace, export or end this file's own code.
__handler_finish() {
    builtin local status=$?
    [[ $__handler_stage == parked || $__handler_stage == leaving ]] && builtin return 0
    __handler_status=$status __handler_stage=parked
    __handler_options=${-//[^aevx]/}
    builtin set +aevx
}

# Reports, then waits for a request. Succeeds with a command to run, and fails to let the shell show its prompt.
__handler_next() {
    builtin local token kind id size encoding keys background=0 IFS=' '
    [[ -z ${TMOUT-} ]] || builtin local TMOUT=0 2>/dev/null
    __handler_install
    [[ -n ${!-} ]] && builtin kill -0 "$!" 2>/dev/null && background=1
    __handler_mark=$((__handler_mark + 1))
    builtin printf 'ready %s %s %s %s\n' "$__handler_mark" "$__handler_id" "$__handler_status" "$background" >&251
    builtin printf '\033]7700;%s;%s\a' "$__handler_token" "$__handler_mark" >&252
    while builtin :; do
        builtin read -r -u 250 token kind id size encoding || { (($? > 128)) && builtin continue; builtin exit; }
        # Other lines are the remains of a request that a signal cut short. The host sends that one again.
        [[ $token == "$__handler_token" ]] || builtin continue
        case $kind in
        exit) builtin exit "$__handler_status" ;;
        discard)
            while LC_ALL=C builtin read -rs -u 252 -t 0.2 -N 65536 keys || [[ -n $keys ]]; do builtin :; done
            builtin printf 'parked\n' >&251
            ;;
        prompt | prompt-if-typed)
            if builtin read -r -t 0 -u 252; then
                builtin printf 'prompt 1\n' >&251
            elif [[ $kind == prompt ]]; then
                builtin printf 'prompt 0\n' >&251
            else
                builtin printf 'parked\n' >&251
                builtin continue
            fi
            __handler_stage=leaving
            builtin return 1
            ;;
        *)
            # `read` counts characters, and a change of locale is slow.
            if [[ $encoding == ascii ]]; then
                builtin read -r -u 250 -N "$size" __handler_code || builtin exit
            else
                LC_ALL=C builtin read -r -u 250 -N "$size" __handler_code || builtin exit
            fi
            ((id > __handler_id)) || builtin continue
            __handler_command=$__handler_code
            [[ $kind == run ]] || __handler_command="__handler_interpret $kind"
            __handler_id=$id __handler_stage=command
            builtin printf 'started %s\n' "$id" >&251
            __handler_is_safe_to_parse || __handler_command='\builtin return 2'
            builtin return 0
            ;;
        esac
    done
}

# A syntax error would end the shell under `set -e`, and within `$(` or `[[` it corrupts the parser of Bash 5.2. In
# those cases another Bash looks first, and reports it.
__handler_is_safe_to_parse() {
    [[ $__handler_options == *e* || $__handler_command == *\(* || $__handler_command == *\[\[* ]] || builtin return 0
    BASH_ENV='' "$BASH" -n -O extglob <<<"$__handler_command"
}

# Gives the next command the options and the `$?` that the last one left.
__handler_resume() {
    [[ -z $__handler_options ]] || builtin set "-$__handler_options"
    builtin return "$__handler_status"
}

# Runs the code in a new interpreter: the host's own choice, unless this shell has put another first on PATH.
__handler_interpret() (
    { builtin set +aevx; } 2>/dev/null
    if [[ $1 == python ]]; then
        names=(python3 python) chosen=${__handler_python-} runner=run.py
    else
        names=(node nodejs) chosen=${__handler_node-} runner=run.cjs
    fi
    found=$(builtin type -P "${names[0]}" || builtin type -P "${names[1]}")
    first=$(PATH=$__handler_path && { builtin type -P "${names[0]}" || builtin type -P "${names[1]}"; })
    [[ $found == "$first" && -n $chosen ]] && found=$chosen
    builtin exec "${found:-${names[0]}}" "$__handler_folder/$runner" 3<<<"$__handler_code"
)

# Under `set -e` a failure ends the command, by returning from each function and file in turn, and spares the shell.
__handler_should_unwind() {
    __handler_failure=$?
    [[ $- == *e* && $BASH_SUBSHELL == 0 && $__handler_stage == command ]] || builtin return 1
    ((${#FUNCNAME[@]} > 1)) && builtin return 0
    __handler_status=$__handler_failure __handler_stage=parked __handler_options=${-//[^aevx]/}
    builtin set +aevx
    builtin return 1
}

# The loop is no function, since `declare` in a command must make a global. Ctrl-Z and a stray `break` leave it.
# shellcheck disable=SC2016
__handler_loop='while { __handler_finish; } 2>/dev/null; __handler_next; do
    \builtin . "$__handler_folder/command.sh" 250<&- 251>&- 252>&-
done
{ __handler_finish; __handler_leave; } 2>/dev/null || \builtin eval "$__handler_loop"'

__handler_leave() {
    [[ $__handler_stage == leaving ]] || builtin return 1
    __handler_stage=prompt
    [[ -z $__handler_options ]] || builtin set "-$__handler_options"
}

# Whatever outlives the shell is killed, so it gives its background jobs time to act on their own TERM.
__handler_stop() {
    builtin trap '' TERM HUP
    builtin set +aevx
    builtin local round
    for ((round = 0; round < 80; round++)); do
        [[ -n $(builtin jobs -rp) ]] || builtin break
        builtin command sleep 0.05
    done
    builtin exit 143
}

# Since Bash 5.1 the hook is a list, and a command that assigns to it replaces only the first item.
__handler_install() {
    if ((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] >= 501)); then
        PROMPT_COMMAND[7700]=$__handler_loop
    else
        PROMPT_COMMAND=$__handler_loop
    fi
}

__handler_install
set -E
trap '{ __handler_should_unwind; } 2>/dev/null && \builtin return "$__handler_failure"' ERR
# An interactive shell would ignore TERM, and on HUP hang up on its jobs. This runs when the foreground job has ended.
trap '{ __handler_stop; } 2>/dev/null' TERM HUP
