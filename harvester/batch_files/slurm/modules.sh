# Gives a job's shell the commands `module` and `ml`. Every bash reads this, so it only defines functions.
#
# A module comes from the admin's table, or else from the machine's Lmod. One that neither has is left out,
# and the job goes on. The reader appends `_harvester_describe` and `_harvester_is_announced` to this file.

module() {
    { local - && set +eux; } 2>/dev/null
    case ${BASH_ENV-} in */init/bash) BASH_ENV=$HARVESTER_MODULES ;; esac # Lmod's script has set its own.
    while case ${1-} in -*) true ;; *) false ;; esac; do shift; done
    _harvester_action=${1-}
    [ $# = 0 ] || shift
    case $_harvester_action in
        load | add | try-load | try-add) _harvester_each _harvester_load "$@" ;;
        unload | rm | del | delete | remove) _harvester_each _harvester_unload "$@" ;;
        swap | switch | sw) _harvester_unload "${1%%/*}" && _harvester_load "${2:-$1}" ;;
        is-avail) _harvester_describe "${1-}" : : || _harvester_ask_lmod is-avail "$@" ;;
        is-loaded) _harvester_has_loaded "${1-}" || _harvester_ask_lmod is-loaded "$@" ;;
        restore)
            _harvester_purge
            _harvester_ask_lmod restore "$@" || _harvester_tell_of_missing "${1:-default}" ;;
        purge | reset)
            _harvester_purge
            _harvester_ask_lmod "$_harvester_action" || true ;;
        list)
            [ -z "${HARVESTER_LOADED-}" ] || echo "Currently Loaded Modules: ${HARVESTER_LOADED%?}" >&2
            _harvester_ask_lmod list || true ;;
        source | .) # The reader has put `module` before a line that sets up a cluster's modules.
            _harvester_path=$PATH
            [ ! -r "$1" ] || . "$1"
            case :$PATH: in *":$_harvester_path:"*) ;; *) PATH=$_harvester_path:$PATH ;; esac
            . "$HARVESTER_MODULES" ;;
        *) _harvester_ask_lmod "$_harvester_action" "$@" || true ;;
    esac
}

ml() {
    { local - && set +x; } 2>/dev/null
    case ${1-list} in
        list | load | add | try-load | unload | rm | del | swap | sw | purge | reset | restore | save | \
            use | unuse | av | avail | spider | show | whatis | help | keyword | is-avail | is-loaded | --*)
            [ $# != 0 ] || set -- list
            module "$@" ;;
        *)
            for _harvester_word; do
                case $_harvester_word in
                    -*) module unload "${_harvester_word#-}" ;;
                    *) module load "$_harvester_word" || return ;;
                esac
            done ;;
    esac
}

# A cluster has Slurm's commands in /usr/bin, so a script that sets PATH afresh still expects to find them.
# bash calls this in the process that would have run the command.
command_not_found_handle() {
    { set +x; } 2>/dev/null
    [ ! -x "${HARVESTER_SLURM_COMMANDS-/dev/null}/$1" ] || exec "$HARVESTER_SLURM_COMMANDS/$@"
    eval 'echo "${BASH_SOURCE[1]:-$0}: line ${BASH_LINENO[0]}: $1: command not found" >&2'
    return 127
}

_harvester_each() {
    _harvester_function=$1
    shift
    for _harvester_name; do
        case $_harvester_name in -*) ;; *) "$_harvester_function" "$_harvester_name" || return ;; esac
    done
}

_harvester_load() {
    if _harvester_describe "$1" : :; then
        _harvester_can_change_shell "$1" || return 0
        _harvester_unload "${1%%/*}"
        _harvester_describe "$1" _harvester_prepend _harvester_set
        export HARVESTER_LOADED="${HARVESTER_LOADED-}$1 "
    elif _harvester_ask_lmod is-avail "$1"; then
        _harvester_can_change_shell "$1" || return 0
        _harvester_ask_lmod load "$1"
    else
        _harvester_tell_of_missing "$1"
    fi
}

_harvester_unload() {
    if _harvester_has_loaded "$1"; then
        _harvester_describe "$_harvester_found" _harvester_remove _harvester_unset
        _harvester_rest=" $HARVESTER_LOADED"
        _harvester_rest="${_harvester_rest%%" $_harvester_found "*} ${_harvester_rest#*" $_harvester_found "}"
        HARVESTER_LOADED=${_harvester_rest# }
    elif [ -n "${LOADEDMODULES-}" ]; then
        _harvester_ask_lmod unload "$1" || true
    fi
}

_harvester_purge() {
    while [ -n "${HARVESTER_LOADED-}" ] && _harvester_has_loaded "${HARVESTER_LOADED%% *}"; do
        _harvester_unload "$_harvester_found"
    done
}

# This leaves the whole name, as it was loaded from the admin's table, in _harvester_found.
_harvester_has_loaded() {
    _harvester_rest=" ${HARVESTER_LOADED-}"
    case $_harvester_rest in
        *" $1 "*) _harvester_found=$1 ;;
        *" $1/"*)
            _harvester_rest=${_harvester_rest#*" $1/"}
            _harvester_found=$1/${_harvester_rest%% *} ;;
        *) return 1 ;;
    esac
}

_harvester_prepend() {
    [ -d "$2" ] || _harvester_tell folder "a module names $2, which this machine does not share with jobs"
    eval "export $1=\"\$2\${$1:+:\$$1}\""
}

_harvester_remove() {
    eval "_harvester_rest=:\${$1-}:"
    case $_harvester_rest in
        *":$2:"*) _harvester_rest=${_harvester_rest%%":$2:"*}:${_harvester_rest#*":$2:"} ;;
    esac
    _harvester_rest=${_harvester_rest#:}
    export "$1=${_harvester_rest%:}"
}

_harvester_set() { export "$1=$2"; }

_harvester_unset() { unset "$1"; }

# This fails if the machine has no Lmod, or if Lmod does.
_harvester_ask_lmod() {
    [ -n "${HARVESTER_SOUGHT_LMOD-}" ] || _harvester_seek_lmod
    [ -x "${LMOD_CMD-}" ] && _harvester_code=$("$LMOD_CMD" sh "$@") && eval "$_harvester_code"
}

# Lmod's script is read by another shell, since it would replace these functions. The submitter's LMOD_CMD
# stays in force on a machine that has no such script, and works there if it lies in a share.
_harvester_seek_lmod() {
    export HARVESTER_SOUGHT_LMOD=1
    _harvester_code=$(
        BASH_ENV='' sh -c '
            for file in @PROFILE_SCRIPTS@; do [ ! -r "$file" ] || . "$file"; done >/dev/null 2>&1
            printf %s "$LMOD_CMD:$MODULEPATH"'
    )
    [ -z "${_harvester_code%%:*}" ] ||
        export LMOD_CMD="${_harvester_code%%:*}" MODULEPATH="${_harvester_code#*:}"
}

# A shell that has not read this file runs `module` as a program, which cannot change that shell's variables.
_harvester_can_change_shell() {
    [ -n "${_harvester_is_a_program-}" ] || return 0
    _harvester_tell shell \
        "nothing was loaded for the module $1: load it in the batch script, or in a bash script"
    return 1
}

_harvester_tell_of_missing() {
    _harvester_is_announced || _harvester_tell missing \
        "nothing was loaded for the module $1, or for any other that this machine lacks; the job goes on"
}

# Each kind of notice is given once in a job, however many shells it has.
_harvester_tell() {
    [ ! -e "${TMPDIR:-/tmp}/.module-notice-$1" ] || return 0
    { true >"${TMPDIR:-/tmp}/.module-notice-$1"; } 2>/dev/null || true
    echo "harvester: $2" >&2
}
