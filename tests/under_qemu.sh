#!/usr/bin/env bash
# Builds the CPU module for 64-bit Arm, and runs pytest with the given arguments on an emulated
# Python. Needs Debian's cmake, g++-aarch64-linux-gnu, mmdebstrap and qemu-user.
set -euo pipefail
cd "$(dirname "$0")/.."
arm=$PWD/build/arm
mkdir -p "$arm"

if [ ! -d "$arm/packages" ]; then
  rm -rf "$arm/root"
  mmdebstrap --variant=extract --arch=arm64 --include=python3.11,libpython3.11-dev,libstdc++6 \
    bookworm "$arm/root"
  python3 -m pip install --target "$arm/packages" --python-version 3.11 --only-binary :all: \
    --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
    jax==0.10.2 nanobind pytest safetensors tabulate tqdm
fi

cat > "$arm/python" <<END
#!/bin/sh
export PYTHONHOME="$arm/root/usr" PYTHONPATH="$arm/packages"
exec qemu-aarch64 -cpu neoverse-n1 -L "$arm/root" "$arm/root/usr/bin/python3.11" "\$@"
END
chmod +x "$arm/python"

cmake -S . -B "$arm/cmake" -DJAXQUANT_CUDA=OFF -DPython_EXECUTABLE="$arm/python" \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_LIBRARY_ARCHITECTURE=aarch64-linux-gnu \
  -DCMAKE_CXX_FLAGS="-idirafter $arm/root/usr/include"
cmake --build "$arm/cmake"
# The module's name holds its architecture, so other interpreters pass it over.
cp --remove-destination "$arm"/cmake/_cpu.*.so jaxquant/
"$arm/python" -m pytest "$@"
