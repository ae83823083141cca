# shellcheck shell=bash disable=SC1090,SC1091
# Prepares a shell on another machine as a login there would, so that the account's own PATH applies.

[[ -r /etc/profile ]] && . /etc/profile
for __handler_profile in ~/.bash_profile ~/.bash_login ~/.profile; do
    if [[ -r $__handler_profile ]]; then
        . "$__handler_profile"
        break
    fi
done

export PAGER=cat GIT_PAGER=cat MANPAGER=cat SYSTEMD_PAGER=cat AWS_PAGER=''
[[ -n ${LC_ALL-}${LC_CTYPE-}${LANG-} ]] || export LANG=C.UTF-8
