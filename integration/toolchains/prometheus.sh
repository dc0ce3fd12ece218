#!/usr/bin/env bash
# usage: eval "$(prometheus.sh PREFIX)"
# Puts Debian 12's prometheus and promtool on the PATH, for the tests (100 MB).
# The package is unpacked and not installed, which would start a service.
set -euo pipefail

prefix=$(realpath -m "$1")/$(cksum <"$0" | cut -d' ' -f1)

if [ ! -e "$prefix/ready" ]; then
  command -v apt-get >/dev/null || { echo "apt-get is needed for Prometheus." >&2; exit 1; }
  echo "Unpacking Debian's prometheus into $prefix." >&2
  rm -rf "$prefix"
  mkdir -p "$prefix"
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  cd "$work"
  # The machine's own package lists may be missing or stale, and only root can renew them.
  mkdir -p lists/partial
  apt=(apt-get -qq -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work")
  apt+=(-o APT::Sandbox::User="$(id -un)")
  "${apt[@]}" update >&2
  "${apt[@]}" download prometheus >&2
  dpkg -x prometheus_*.deb "$prefix"
  "$prefix/usr/bin/promtool" --version >/dev/null
  touch "$prefix/ready"
fi
printf 'export PATH=%q:"$PATH"\n' "$prefix/usr/bin"
