# Installs what building and testing need. Sourced by ./run and .ci/run.
# Packages come from apt; everything else goes under $TOOLS, outside the checkout.

TOOLS=${WEFT_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/weft}
VENV=$TOOLS/venv
CLANG_FORMAT=clang-format-19
CLANG_TIDY=clang-tidy-22  # The first that skips system headers, which makes it several times faster.
ARROW=27.0.0
UV=0.14.0  # Its releases drop options.

BUILD_PACKAGES=(
  ca-certificates
  ccache
  cmake
  g++
  libbz2-dev
  libcli11-dev
  libcpp-httplib-dev
  libcurl4-openssl-dev
  libdnnl-dev
  libedit-dev
  libexpat1-dev
  libfabric-dev
  libfmt-dev
  libgtest-dev
  libhwloc-dev
  libhwy-dev
  liblzma-dev
  libopenmpi-dev
  libpcre2-dev
  libssl-dev
  libtomlplusplus-dev
  libutf8proc-dev
  libxxhash-dev
  libyaml-cpp-dev
  libzip-dev
  libzstd-dev
  ninja-build
  nlohmann-json3-dev
  openmpi-bin
  pkg-config
  zlib1g-dev
)

LINT_PACKAGES=("$CLANG_FORMAT" "$CLANG_TIDY" "libomp-${CLANG_TIDY##*-}-dev" git)

# What the tests start. The tests of the second list are skipped without it, since a developer
# may not want those: Debian runs an ssh server once it is installed.
TEST_PACKAGES=(libnss-wrapper mold openssh-client openssl python3-dev time)
[[ -z ${CI:-} ]] || TEST_PACKAGES+=(chromium fish openssh-server zsh)

say() { echo "run: $*" >&2; }

install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    say "this is not Debian or Ubuntu, so install the equivalents of these yourself: $*"
    return
  fi
  local package missing=() as_root=(env DEBIAN_FRONTEND=noninteractive)
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "installing ${missing[*]}"
  ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

install_build_packages() {
  install_packages "${BUILD_PACKAGES[@]}"
  install_arrow
  if command -v nvcc >/dev/null || [[ -x ${CUDA_HOME:-/usr/local/cuda}/bin/nvcc ]]; then
    install_cudnn_frontend
  fi
}

# Debian has no Apache Arrow, and pyarrow's wheel has its C++ headers and libraries.
install_arrow() {
  [[ -e $TOOLS/arrow/pyarrow-$ARROW.dist-info ]] && return
  say "installing Apache Arrow into $TOOLS"
  pip_install --no-deps --only-binary pyarrow --target "$TOOLS/arrow" "pyarrow==$ARROW"
}

# NVIDIA ships cuDNN's C++ headers in a wheel.
install_cudnn_frontend() {
  local version=1.35.1
  [[ -d $TOOLS/cudnn-frontend/nvidia_cudnn_frontend-$version.dist-info ]] && return
  say "installing cuDNN's front-end headers into $TOOLS"
  pip_install --no-deps --target "$TOOLS/cudnn-frontend" "nvidia-cudnn-frontend==$version"
}

make_venv() {
  [[ $("$VENV/bin/uv" --version 2>/dev/null) == "uv $UV"* ]] && return
  install_packages python3-venv
  python3 -m venv "$VENV"
  "$VENV/bin/pip" install -q "uv==$UV"
}

pip_install() {
  make_venv
  "$VENV/bin/uv" pip install -q --system-certs --python "$VENV/bin/python" "$@"
}

# PyTorch and Transformers, which the tests and benchmarks compare against.
install_python() {
  cmp -s tests/requirements.txt "$VENV/requirements.txt" && return
  say "installing tests/requirements.txt into $VENV"
  pip_install -r tests/requirements.txt
  cp tests/requirements.txt "$VENV/requirements.txt"
}

install_linters() {
  install_packages "${LINT_PACKAGES[@]}"
  install_python
}

install_test_packages() { install_packages "${TEST_PACKAGES[@]}"; }

# For building, testing and linting, in one call of apt.
install_system_packages() {
  install_packages "${BUILD_PACKAGES[@]}" "${TEST_PACKAGES[@]}" "${LINT_PACKAGES[@]}"
  install_build_packages
}

# A Kubernetes API server, its Job controller, etcd and kubectl, for the tests: about 700 MB.
install_kubernetes() {
  [[ -x $TOOLS/kubernetes/bin/kube-apiserver ]] && return
  need_micromamba Kubernetes
  say "installing Kubernetes into $TOOLS"
  micromamba create -q -y -p "$TOOLS/kubernetes" -c conda-forge \
    kubernetes-{server,client}'=1.34.*' etcd >&2
}

# The programs that the GGUF tests run.
install_llama_cpp() {
  [[ -x $TOOLS/llama.cpp/bin/llama-server ]] && return
  need_micromamba llama.cpp
  say "installing llama.cpp into $TOOLS"
  micromamba create -q -y -p "$TOOLS/llama.cpp" -c conda-forge 'llama.cpp=9222=cpu*' >&2
}

# oneCCL's headers and two libraries, out of Intel's wheels of 570 MB.
install_oneccl() {
  local prefix=$TOOLS/oneccl wheels=$TOOLS/oneccl-wheels release=2022.2.0
  [[ -e $prefix/libccl.so.1 || $(uname -m) != x86_64 ]] && return
  say "installing oneCCL into $prefix"
  pip_install --no-cache --no-deps --target "$wheels/cpu" {oneccl-cpu,oneccl-cpu-devel}"==$release"
  pip_install --no-cache --no-deps --target "$wheels/common" "oneccl==$release"
  mkdir -p "$prefix"
  cp -r "$wheels"/cpu/share/doc/ccl/licensing "$prefix/licences"
  cp -r "$wheels/cpu/include" "$wheels/common/lib/libccl.so.2" "$wheels/cpu/lib/libccl.so.1" "$prefix"
  rm -r "$wheels"
}

# Debian's kernel, for a virtual machine. It is only unpacked, so this machine's boot is left alone.
install_guest_kernel() {
  [[ -e $TOOLS/kernel ]] && return
  say "unpacking a kernel into $TOOLS"
  local scratch package
  scratch=$(mktemp -d)
  package=$(apt-cache depends linux-image-amd64 | awk '/Depends/ { print $2; exit }')
  (cd "$scratch" && apt-get download -qq "$package" && dpkg-deb -x ./*.deb kernel)
  depmod -b "$scratch/kernel" "${package#linux-image-}"
  mv "$scratch/kernel" "$TOOLS"
  rm -r "$scratch"
}

need_micromamba() {
  command -v micromamba >/dev/null && return
  say "installing $1 needs micromamba, a single program. Get it from your package manager or" \
    "as the Mamba project's installation guide says, and put it on PATH."
  return 1
}

# Intel's SYCL compiler, its OpenCL driver for processors, and oneMKL: about 4 GB.
install_sycl() {
  local prefix=$TOOLS/sycl release='2025.3.*'
  [[ -x $prefix/bin/icpx && -e $prefix/include/oneapi/mkl/blas.hpp ]] && return
  need_micromamba SYCL
  say "installing icpx and oneMKL into $prefix"
  micromamba create -q -y -p "$prefix" -c conda-forge "dpcpp_linux-64=$release" intel-opencl-rt >&2
  # Intel's wheels have oneMKL's SYCL interface, and a TBB that loads beside an older libstdc++.
  pip_install --link-mode copy --no-deps --prefix "$prefix" \
    {mkl,mkl-include,onemkl-sycl-blas,onemkl-sycl-include}"==$release" 'tbb==2022.3.*'
}
