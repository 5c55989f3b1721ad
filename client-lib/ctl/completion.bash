# Completion for gpurdmactl and gpurdmad. It reads their --help, so it knows what the installed release knows.
# shellcheck shell=bash

_gpurdma_offer() {
    local word
    COMPREPLY=()
    while read -r word; do
        [[ $word && $word == "${COMP_WORDS[COMP_CWORD]}"* ]] && COMPREPLY+=("$word")
    done
}

# What --help shows as the value of an option or a verb: PATH, yes|no, or nothing.
_gpurdma_value_of() {
    awk -v name="$2" '$1 == name && substr($0, length(name) + 4, 1) != " " { print $2; exit }' <<<"$1"
}

_gpurdma_offer_value() {
    case $1 in
    *PATH* | *FILE* | SRC | DST) compopt -o default 2>/dev/null ;;
    *LEVEL*) _gpurdma_offer < <(printf '%s\n' error warning info debug) ;;
    *'|'*) _gpurdma_offer < <(tr -d '[]' <<<"$1" | tr '|' '\n') ;;
    esac
}

_gpurdmad() {
    local help value
    help=$("$1" --help 2>/dev/null) || return
    value=$(_gpurdma_value_of "$help" "${COMP_WORDS[COMP_CWORD - 1]}")
    if [[ $value ]]; then
        _gpurdma_offer_value "$value"
    else
        _gpurdma_offer < <(grep '^  --' <<<"$help" | grep -oE -- '(^  |, )--[a-z-]+' | tr -d ' ,')
    fi
}

# usage: _gpurdma_ask PROGRAM SOCKET VERB KEY
_gpurdma_ask() {
    "$1" ${2:+--socket "$2"} --json "$3" 2>/dev/null | grep -oE "\"$4\": \"?[[:alnum:]_.:/-]+" |
        sed -E 's/^"[a-z]+": "?//' | sort -u
}

_gpurdmactl() {
    local help verb='' socket='' word i previous=${COMP_WORDS[COMP_CWORD - 1]}
    help=$("$1" --help 2>/dev/null) || return
    for ((i = 1; i < COMP_CWORD; i++)); do
        word=${COMP_WORDS[i]}
        [[ $word == --socket ]] && socket=${COMP_WORDS[i + 1]}
        if [[ $word == -* ]]; then
            [[ $(_gpurdma_value_of "$help" "$word") ]] && ((i++))
        elif [[ ! $verb ]]; then
            verb=$word
        fi
    done
    if [[ $previous == -* && $(_gpurdma_value_of "$help" "$previous") ]]; then
        _gpurdma_offer_value "$(_gpurdma_value_of "$help" "$previous")"
    elif [[ ${COMP_WORDS[COMP_CWORD]} == -* ]]; then
        _gpurdma_offer < <(awk -v verb="$verb:" '/^[A-Z]/ { on = $0 == "Options:" || $3 == verb } on' <<<"$help" |
            grep -oE -- '(^  |, )--[a-z-]+' | tr -d ' ,')
    elif [[ ! $verb ]]; then
        _gpurdma_offer < <(awk '/^[A-Z]/ { on = /^Verbs/ } on && /^  [a-z]/ { print $1 }' <<<"$help")
    elif [[ $verb == kick ]]; then
        _gpurdma_offer < <(_gpurdma_ask "$1" "$socket" clients client)
    elif [[ $verb == *drain ]]; then
        _gpurdma_offer < <(_gpurdma_ask "$1" "$socket" rails name)
    else
        _gpurdma_offer_value "$(_gpurdma_value_of "$help" "$verb")"
    fi
}

complete -F _gpurdmactl gpurdmactl
complete -F _gpurdmad gpurdmad
