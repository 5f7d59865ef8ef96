#!/usr/bin/env bash
# Unpacks Debian's prometheus package into FOLDER for the tests. An install would start a service.
set -euo pipefail
[[ -x $1/usr/bin/promtool ]] && exit 0
mkdir -p "$1/lists/partial"
cd "$1"
own=(-qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=$(id -un)")
apt-get "${own[@]}" update
apt-get "${own[@]}" download prometheus
dpkg --extract prometheus_*.deb .
rm -r lists prometheus_*.deb
