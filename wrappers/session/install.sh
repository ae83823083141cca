#!/usr/bin/env bash
# Stands in for pip and npm, and has the host install packages. Whatever else it is asked goes to the real program.
#
# The request is one line on the FIFO $HANDLER_INSTALLS: a number, this program's name, the current folder and the
# arguments, with tabs between them. The host answers with a file of that number: an exit code, and then a message.

tool=${0##*/} support=${0%/*/*}
[[ $tool == npm ]] || tool=pip

run_the_real_one() {
    [[ $tool == npm ]] || exec python3 -m pip "${given[@]}"
    PATH=${PATH//"${0%/*}:"/} exec npm "${given[@]}"
}

# Options may come before the verb.
given=("$@")
for ((verb = 0; verb < $#; verb++)); do
    [[ ${given[verb]} == -* ]] || break
done
set -- "${given[verb]}" "${given[@]:0:verb}" "${given[@]:verb+1}"

[[ $1 == install || ($tool == npm && ($1 == i || $1 == add)) ]] || run_the_real_one
[[ -p ${HANDLER_INSTALLS-} ]] || run_the_real_one
has_names=''
for word in "${@:2}"; do
    case $word in
    # These choose a place of their own, or ask for help.
    --user | -t | --target | --target=* | --prefix | --prefix=* | -e | --editable | -h | --help) run_the_real_one ;;
    *[$'\t\n']*) echo "error: an argument holds a tab or a line break" >&2 && exit 2 ;;
    [!-]* | --requirement=*) has_names=1 ;;
    esac
done
[[ -n $has_names ]] || run_the_real_one

number=$$$RANDOM
IFS=$'\t'
printf '%s\n' "$number$IFS$tool$IFS${PWD//[$'\t\n']/?}$IFS${*:2}" >"$HANDLER_INSTALLS" || exit
answer=$support/installs/$number
until [[ -e $answer ]]; do sleep 0.02; done
{
    read -r code
    if ((code)); then cat >&2; else cat; fi
} <"$answer"
exit "$code"
