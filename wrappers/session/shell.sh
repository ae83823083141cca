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
#   whenever the shell parks                                          ready MARK ID STATUS BACKGROUND RAN
#
# Each `ready` is followed by a numbered mark on the terminal, which tells the host that it has all earlier output.
# RAN is 0 after a typed line that held no command. STATUS is then still that of the last command.

if ((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] < 404)); then
    echo "a session needs Bash 4.4 or later, and this is $BASH_VERSION" >&2
    exit 127
fi

# Above the numbers that scripts choose, and below the limits that they set with `ulimit -n`.
exec 53<&3 54>&4 55>&1 3<&- 4>&-
__handler_folder=${BASH_SOURCE[0]%/*}
__handler_token=$HANDLER_SESSION __handler_bash=$BASH
__handler_mark=0 __handler_id=0 __handler_status=0 __handler_options='' __handler_stage=prompt
__handler_ran=1 __handler_typed=('' '') __handler_has_packages=0

PS1='\w\$ '
# shellcheck source=/dev/null
. "$__handler_folder/setup.sh" 53<&- 54>&- 55>&-
__handler_path=$PATH
unset HISTFILE MAILCHECK
set +H

# Notes how a command ended, and suspends the options that would trace, export or end this file's own code.
__handler_finish() {
    builtin local status=$?
    [[ $__handler_stage == parked || $__handler_stage == leaving ]] && builtin return 0
    __handler_options=${-//[^aevx]/}
    builtin set +aevx
    __handler_ran=1
    [[ $__handler_stage != prompt ]] || __handler_judge_line "$status"
    [[ $__handler_ran == 0 ]] || __handler_status=$status
    __handler_stage=parked
}

# After a line with no command, `$?` is that of the last typed command, since Bash forgets what ran in its hook.
# Bash numbers the commands that it runs. A syntax error gets no number, but it sets `$?` to 2 and enters the history.
__handler_judge_line() {
    builtin local number='\#' entry='\!'
    number=${number@P} entry=${entry@P}
    if [[ $number == "${__handler_typed[0]}" ]]; then
        [[ $1 == 2 && "$1 $entry" != "${__handler_typed[1]}" ]] || __handler_ran=0
    fi
    __handler_typed=("$number" "$1 $entry")
}

# Reports, then waits for a request. Succeeds with a command to run, and fails to let the shell show its prompt.
__handler_next() {
    builtin local token kind id size encoding background=0 IFS=' '
    [[ -z ${TMOUT-} ]] || builtin local TMOUT=0 2>/dev/null
    __handler_install
    [[ -n ${!-} ]] && builtin kill -0 "$!" 2>/dev/null && background=1
    __handler_mark=$((__handler_mark + 1))
    builtin printf 'ready %s\n' "$__handler_mark $__handler_id $__handler_status $background $__handler_ran" >&54
    builtin printf '\033]7700;%s;%s\a' "$__handler_token" "$__handler_mark" >&55
    while builtin :; do
        builtin read -r -u 53 token kind id size encoding || { (($? > 128)) && builtin continue; builtin exit; }
        # Other lines are the remains of a request that a signal cut short. The host sends that one again.
        [[ $token == "$__handler_token" ]] || builtin continue
        [[ $__handler_has_packages == 1 || ! -e $__handler_folder/search-paths ]] || __handler_add_packages
        case $kind in
        exit) builtin exit "$__handler_status" ;;
        discard)
            __handler_discard <&55 &>/dev/null
            builtin printf 'parked\n' >&54
            ;;
        prompt | prompt-if-typed)
            if builtin read -r -t 0 -u 55; then
                builtin printf 'prompt 1\n' >&54
            elif [[ $kind == prompt ]]; then
                builtin printf 'prompt 0\n' >&54
            else
                builtin printf 'parked\n' >&54
                builtin continue
            fi
            __handler_stage=leaving
            builtin return 1
            ;;
        *)
            # `read` counts characters, and a change of locale is slow.
            if [[ $encoding == ascii ]]; then
                builtin read -r -u 53 -N "$size" __handler_code || builtin exit
            else
                LC_ALL=C builtin read -r -u 53 -N "$size" __handler_code || builtin exit
            fi
            ((id > __handler_id)) || builtin continue
            __handler_command=$__handler_code
            [[ $kind == run ]] || __handler_command="__handler_interpret $kind"
            __handler_id=$id __handler_stage=command __handler_ran=1
            builtin printf 'started %s\n' "$id" >&54
            if ! __handler_is_safe_to_parse; then
                __handler_command='\builtin return 2'
            elif [[ $__handler_options == *x* ]]; then
                # From within the command, so that the trace does not show the `eval` around it.
                __handler_command="{ __handler_resume x && \\builtin :; } 2>/dev/null; $__handler_command"
            fi
            builtin return 0
            ;;
        esac
    done
}

# At the session's first cell, the host lists the folders of the cells' packages, each after its variable's name.
__handler_add_packages() {
    builtin local name folder
    __handler_has_packages=1
    while builtin read -r name folder; do
        builtin export "$name=${!name:+${!name}:}$folder"
    done <"$__handler_folder/search-paths"
}

# Reads the terminal until it has been silent for 0.2 s. `read` would take megabytes of keys one byte at a time.
__handler_discard() (
    modes=$(builtin command -p stty -g) && builtin command -p stty -icanon -isig -echo min 0 time 2 || builtin exit 0
    builtin command -p cat
    builtin command -p stty "$modes"
)

# A syntax error would end the shell under `set -e`, and within `$(` or `[[` it corrupts the parser of Bash 5.2. In
# those cases another Bash looks first. It speaks only if it finds one, as its warnings are not the command's.
__handler_is_safe_to_parse() {
    if [[ $__handler_options != *[ex]* ]]; then
        case $__handler_command in
        *\(* | *\[\[* | *set\ -*) ;;
        *) builtin return 0 ;;
        esac
    fi
    __handler_parse 2>/dev/null || __handler_parse
}

__handler_parse() {
    BASH_ENV='' "$__handler_bash" -n -O extglob <<<"$__handler_command"
}

# Gives the next command the options and the `$?` that the last one left. Tracing resumes only with the argument `x`.
__handler_resume() {
    builtin local options=${__handler_options/x/${1-}}
    [[ -z $options ]] || builtin set "-$options"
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
# It sources command.sh, so that `return` and a failure under `set -e` have a file to leave. That file is one line:
# Bash counts a command's lines from there, and `set -v` would print any others.
# shellcheck disable=SC2016
__handler_loop='while { __handler_finish; } 2>/dev/null; __handler_next; do
    \builtin . "$__handler_folder/command.sh" 53<&- 54>&- 55>&-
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
