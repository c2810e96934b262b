# Sourced by the other scripts: installs what is missing of uv, the Python environment, Java and PostgreSQL.
cd "$(dirname "$0")/.."
PATH="$PATH:$PWD/.tools/bin"

have() { command -v "$1" >/dev/null 2>&1; }
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

# The package's name for apt (the first that exists), for dnf, and for Homebrew.
install_package() {
    if have apt-get; then
        as_root apt-get update -qq
        for name in $1; do
            if apt-cache show "$name" 2>/dev/null | grep -q '^Version'; then break; fi
        done
        echo "Installing $name" >&2
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$name" >&2
    elif have dnf; then
        as_root dnf install -y $2 >&2
    elif have brew; then
        brew install "$3" >&2
    else
        echo "Found none of apt-get, dnf and brew: install $3 yourself, then run this again." >&2
        exit 2
    fi
}

if ! have uv; then
    python3 -m pip --version >/dev/null 2>&1 || install_package python3-pip python3-pip python
    python3 -m pip install --quiet --disable-pip-version-check --target .tools uv
fi
uv sync --inexact --compile-bytecode ${UV_SYNC_FLAGS:-}
if ! .venv/bin/python -c 'from infra.java import find_java; find_java()' 2>/dev/null; then
    install_package "temurin-25-jre openjdk-25-jre-headless" java-25-openjdk-headless temurin@25
    unset JAVA_HOME
fi
if ! .venv/bin/python -c 'from infra.postgres_server import find_programs; find_programs()' 2>/dev/null; then
    install_package postgresql "postgresql-server postgresql-contrib" postgresql@18
fi
