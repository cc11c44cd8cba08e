# What the scripts for throwaway servers share. A script sets `name`, sources this file with its own arguments,
# defines `start` and `ready`, and ends with `dispatch`. It may change `tools`, `marker` and `stop_signal`.
# shellcheck shell=bash disable=SC2154
usage() { echo "usage: $0 start|stop|kill DIR" >&2; exit 2; }
[ $# -eq 2 ] || usage
action=$1
folder=$(realpath --canonicalize-missing "$2")
data="$folder/data"
# An argument that only this server has on its command line.
marker=$data
stop_signal=TERM
umask 022

# `owner` goes before a command that refuses to run as root.
if [ $EUID -eq 0 ]; then
  # Root's home is closed to others.
  cache=/var/cache/foldline
  owner=(setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups)
else
  cache="${XDG_CACHE_HOME:-$HOME/.cache}/foldline"
  owner=()
fi
tools="$cache/${name,,}"

# Gives files in DIR to the user that `owner` runs commands as.
hand_over() {
  "${owner[@]}" test -x "$folder" || { echo "$0: the user nobody cannot reach $folder" >&2; exit 1; }
  [ $EUID -ne 0 ] || chown --recursive nobody "$@"
}

# install_tools INSTALLER PACKAGE... fills $tools, unless it was filled with the same packages before.
install_tools() {
  mkdir -p "$cache"
  {
    flock 9
    [ "$(cat "$tools/installed" 2>/dev/null)" != "${*:2}" ] || return 0
    rm -rf "$tools"
    "$@" >&2
    echo "${*:2}" >"$tools/installed"
  } 9>"$tools.lock"
}

# One at a time, as all of them unpack into the same package cache.
from_conda_forge() {
  command -v micromamba >/dev/null || { echo "$0 needs micromamba to install $name" >&2; exit 1; }
  flock "$cache/micromamba.lock" \
    micromamba create --quiet --yes --prefix "$tools" --override-channels --channel conda-forge "$@"
}

# Below the ports that the kernel hands out, so that no client takes it while the server is down.
free_port() {
  local port
  while port=$((10000 + RANDOM % 10000)); grep --quiet -s ":$(printf %04X $port) " /proc/net/tcp{,6}; do :; done
  echo $port
}

# The port at the end of the URL in DIR/env.
saved_port() { sed 's/.*://' "$folder/env"; }

# A process id may have been reused, so the command line decides.
running() {
  pid=$(cat "$folder/pid" 2>/dev/null) && grep --quiet --null-data -Fx -- "$marker" "/proc/$pid/cmdline" 2>/dev/null
}

fail() {
  { echo "$name did not start:"; tail -n 50 "$folder/log"; } >&2
  exit 1
}

# Runs a command in the background, and returns once the script's `ready` succeeds.
launch() {
  "$@" </dev/null >>"$folder/log" 2>&1 &
  echo $! >"$folder/pid"

  local deadline=$((SECONDS + 120))
  until ready; do
    if ! kill -0 $! 2>/dev/null || [ $SECONDS -ge $deadline ]; then
      crash
      fail
    fi
    sleep 0.05
  done
}

# A process holds its ports and locks until its last thread has ended.
await_end() {
  local process
  for process; do
    while grep --quiet -s '^State:\s*[^ZX[:space:]]' "/proc/$process"/task/*/status; do sleep 0.05; done
  done
}

# The server's children may lead groups of their own. Once halted, it starts no more of them.
crash() {
  running || return 0
  kill -s STOP "$pid" 2>/dev/null || return 0
  local children
  mapfile -t children < <(grep -ls "^PPid:\s*$pid$" /proc/[0-9]*/status | cut -d/ -f3)
  kill -s KILL "${children[@]}" "$pid" 2>/dev/null || true
  await_end "${children[@]}" "$pid"
}

stop() {
  running || return 0
  kill -s "$stop_signal" "$pid" 2>/dev/null || true
  local deadline=$((SECONDS + 30))
  while running; do
    [ $SECONDS -lt $deadline ] || crash
    sleep 0.05
  done
  await_end "$pid"
}

dispatch() {
  case $action in
    start) if ! running; then start; fi ;;
    stop) stop ;;
    kill) crash ;;
    *) usage ;;
  esac
}
