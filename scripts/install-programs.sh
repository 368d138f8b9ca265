#!/bin/sh
# Installs the system programs that the tests use. A test whose program is still missing is skipped.

# program:apt package:brew package
PROGRAMS="
redis-server:redis-server:redis
swipl:swi-prolog-nox:swi-prolog
minizinc:minizinc:minizinc
bwrap:bubblewrap:
espeak-ng:espeak-ng:espeak-ng
chromium:chromium:chromium
docker-compose:docker-compose:docker-compose
openssl:openssl:openssl
git:git:git
"

if command -v apt-get >/dev/null; then field=2; else field=3; fi
missing=""
for entry in $PROGRAMS; do
  command -v "${entry%%:*}" >/dev/null || missing="$missing $(echo "$entry" | cut -d: -f$field)"
done
[ -n "$(echo $missing)" ] || exit 0

echo "Installing:$missing"
if [ $field = 2 ]; then
  [ "$(id -u)" = 0 ] || sudo=sudo
  install="$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends"
  $sudo apt-get update -qq
else
  install="brew install"
fi
# If that fails, install each package separately, so that an unavailable one does not block the others.
$install $missing >/dev/null || for package in $missing; do
  $install "$package" >/dev/null || echo "Could not install $package."
done
