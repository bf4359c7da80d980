#!/bin/sh
# Installs the system packages that the tests need, where it can, and otherwise names them.
set -eu

has() { command -v "$1" >/dev/null 2>&1; }
has_library() { PATH="$PATH:/sbin" ldconfig -p 2>/dev/null | grep -q "$1"; }

missing=""
has chromium || has chromium-browser || has google-chrome || missing="$missing chromium"
has firefox-esr || has firefox || missing="$missing firefox-esr"
has xvfb-run || missing="$missing xvfb"
has xauth || missing="$missing xauth"
has unshare || missing="$missing util-linux"
has npm || missing="$missing npm"
has git || missing="$missing git"
has_library libOSMesa || missing="$missing libosmesa6"
has_library libGLU || missing="$missing libglu1-mesa"
has_library libGLX_mesa || missing="$missing libglx-mesa0 libgl1-mesa-dri"
[ -n "$missing" ] || exit 0

as_root=""
[ "$(id -u)" = 0 ] || as_root="sudo"
if has apt-get && $as_root true 2>/dev/null; then
    $as_root apt-get update -qq
    # The viewer's tests are quicker in this, but run without it.
    if apt-cache show chromium-headless-shell >/dev/null 2>&1; then
        missing="$missing chromium-headless-shell"
    fi
    echo "Installing:$missing"
    # shellcheck disable=SC2086
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $missing >/dev/null
else
    echo "The tests need these system packages (Debian's names). Please install them:$missing" >&2
    exit 1
fi
