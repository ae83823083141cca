# shellcheck shell=bash
# Looks after a session's shell on another machine, over a channel that has no terminal. It passes the shell's
# requests and reports, and does there what the host does itself for a local shell.
#
#   file NAME BYTES, then the bytes      places a support file
#   open TOKEN                           answers `folder PATH`; the host then starts PATH/start on a terminal
#   request BYTES, then the bytes        passed on only when whole
#   signal NAME                          to the terminal's foreground job
#   probe                                answers `probe reading|watching|unknown|no lines|hidden-lines|keys`
#   end of input                         ends every process of the session, and answers `stopped`

if ((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] < 404)); then
    echo "a session needs Bash 4.4 or later, and this is $BASH_VERSION" >&2
    exit 127
fi

set +eu
export LC_ALL=C
unset TMOUT
umask 077
# A lost connection must still reach the clean-up.
trap '' HUP PIPE
# The path goes into a command for a login shell of any kind, so it may hold nothing that needs quoting.
[[ ${TMPDIR-} =~ ^/[A-Za-z0-9_./-]*$ ]] || TMPDIR=/tmp
folder=$(mktemp -d "${TMPDIR%/}/handler-session.XXXXXXXXXX") || exit
token='' relay='' shell='' terminal=''

# Prints `PID PARENT SESSION` for each live process. A system without /proc gives no session.
list_processes() {
    local file stat
    if [[ ! -r /proc/self/stat ]]; then
        ps -A -o pid= -o ppid= -o state= | awk '$3 !~ /Z/ { print $1, $2, 0 }'
        return
    fi
    for file in /proc/[0-9]*/stat; do
        stat=''
        IFS= read -r -d '' stat <"$file"
        # shellcheck disable=SC2086
        set -- ${stat##*) }
        [[ -n $stat && $1 != Z ]] && echo "${stat%% *} $2 $4"
    done 2>/dev/null
}

find_shell() {
    [[ -n $shell ]] || { [[ -s $folder/shell ]] && read -r shell terminal <"$folder/shell"; }
}

# Sets `job` to the terminal's foreground group.
find_foreground() {
    local stat=''
    job=''
    find_shell || return
    if [[ -r /proc/self/stat ]]; then
        IFS= read -r -d '' stat <"/proc/$shell/stat"
        read -r _ _ _ _ _ job _ <<<"${stat##*) }"
    else
        job=$(ps -o tpgid= -p "$shell")
        job=${job// /}
    fi 2>/dev/null
    [[ $job -gt 1 ]]
}

is_terminal() {
    [[ /proc/$1/fd/$2 -ef $terminal || /proc/$1/fd/$2 -ef /dev/tty ]]
}

# Prints how one thread waits for the terminal, going by the system call in which it is blocked.
thread_waits() {
    local pid=$1 call first second kind fd word
    read -r call first second _ <"$2/syscall" || { echo unknown && return; }
    case $HOSTTYPE:$call in
    x86_64:0 | x86_64:19 | aarch64:63 | aarch64:65) is_terminal "$pid" $((first)) && echo reading ;;
    x86_64:232 | x86_64:281 | x86_64:441 | aarch64:22 | aarch64:441)
        while read -r kind fd _; do
            [[ $kind == tfd: ]] && is_terminal "$pid" "$fd" && echo watching
        done <"/proc/$pid/fdinfo/$((first))"
        ;;
    x86_64:7 | x86_64:271 | aarch64:73)
        ((second > 0 && second <= 64)) || return
        while read -r fd word; do
            ((word & 1)) && is_terminal "$pid" "$fd" && echo watching
        done < <(peek "$pid" "$first" $((second * 8)) | od -An -v -w8 -td4)
        ;;
    x86_64:23 | x86_64:270 | aarch64:72)
        ((first > 0 && second != 0)) || return
        word=$(peek "$pid" "$second" 8 | od -An -td8)
        for ((fd = 0; fd < first && fd < 63; fd++)); do
            ((word >> fd & 1)) && is_terminal "$pid" "$fd" && echo watching
        done
        ;;
    x86_64:* | aarch64:*) ;;
    *) echo unknown ;;
    esac
}

peek() {
    dd if="/proc/$1/mem" bs=1 skip=$(($2)) count="$3"
}

probe() {
    local file thread found=unknown modes mode=lines verdict
    if find_foreground; then
        # shellcheck disable=SC2013
        [[ -r /proc/self/stat ]] && found=$(for file in $(grep -lE "\) . [0-9]+ $job [^)]*\$" /proc/[0-9]*/stat); do
            for thread in "${file%stat}task/"*; do thread_waits "${file//[^0-9]/}" "$thread"; done
        done)
        modes=" $(stty -a <"$terminal") "
        [[ $modes == *[[:space:]]-echo[[:space:]]* ]] && mode=hidden-lines
        [[ $modes == *[[:space:]]-icanon[[:space:]]* ]] && mode=keys
    else
        found=''
    fi
    for verdict in reading watching unknown no; do
        [[ $found == *$verdict* ]] && break
    done
    echo "probe $verdict $mode"
}

# Sets `members` to the session's processes: those of the terminal's session, those that carry our token in their
# environment, as one that called setsid still does, and the descendants of both.
find_members() {
    local table pid parent session file known=-1
    local -A ours=()
    table=$(list_processes)
    # shellcheck disable=SC2013
    for file in $(grep -lzxF "HANDLER_SESSION=$token" /proc/[0-9]*/environ); do
        ours[${file//[^0-9]/}]=1
    done
    while ((known != ${#ours[@]})); do
        known=${#ours[@]}
        while read -r pid parent session; do
            [[ $pid == "$shell" || $session == "$shell" || -n ${ours[$parent]} ]] && ours[$pid]=1
        done <<<"$table"
    done
    members=("${!ours[@]}")
    ((${#members[@]} > 0))
}

stop() {
    local timer round
    if find_shell && find_members; then
        kill -s TERM "${members[@]}"
        kill -s CONT "${members[@]}"
        sleep 4.5 &
        timer=$!
        while [[ $(jobs -rp) == *$timer* ]] && find_members; do sleep 0.05; done
        kill %%
        for ((round = 0; round < 50; round++)); do
            find_members || break
            kill -s KILL "${members[@]}"
        done
    fi
    [[ -z $relay ]] || kill "$relay"
    rm -rf "$folder"
    echo stopped
}
trap 'stop 2>/dev/null' EXIT

open() {
    token=$1
    mkfifo "$folder/requests" "$folder/reports" || exit
    exec 3<>"$folder/requests" 4<>"$folder/reports"
    cat <&4 3<&- &
    relay=$!
    cat >"$folder/start" <<END || exit
echo "\$\$ \$(tty)" >$folder/shell
HANDLER_SESSION=$token exec bash --noprofile --rcfile $folder/shell.sh -i 3<$folder/requests 4>$folder/reports
END
    printf '\nfolder %s\n' "$folder"
}

while read -r verb first second; do
    case $verb in
    file) read -r -N "$second" bytes && printf %s "$bytes" >"$folder/$first" || exit ;;
    open) open "$first" ;;
    request)
        read -r -N "$first" bytes || exit
        # In the background, since a shell that dies meanwhile would leave this write blocked for ever.
        if ((first > 4096)); then
            printf %s "$bytes" 3<&- >"$folder/requests" &
        else
            printf %s "$bytes" >&3
        fi
        ;;
    signal) find_foreground && kill -s "$first" -- "-$job" 2>/dev/null ;;
    probe) probe 2>/dev/null ;;
    esac
done
