// The interposer is loaded into every program of a job, so it must load beside any C library.
#ifndef COMPAT_H
#define COMPAT_H

// GLIBC(version) names the version of a function that came to x86-64 before arm64 existed.
#if defined(__x86_64__)
#define GLIBC(version) "GLIBC_" version
#elif defined(__aarch64__)
#define GLIBC(version) "GLIBC_2.17"
#else
#error "the interposer supports x86-64 and arm64"
#endif

#define OLD_GLIBC GLIBC("2.2.5")

// A container may be older than the build host. These functions got new symbol versions when
// they moved into libc, so ask for the old ones.
#define USE_OLD(name) __asm__(".symver " #name "," #name "@" OLD_GLIBC)
USE_OLD(dlclose);
USE_OLD(dlerror);
USE_OLD(dlvsym);
USE_OLD(pthread_create);
USE_OLD(pthread_detach);
USE_OLD(pthread_key_create);
USE_OLD(pthread_mutex_trylock);
USE_OLD(pthread_once);
USE_OLD(pthread_setspecific);
USE_OLD(pthread_sigmask);

// STAND_IN exports own_NAME as one version of glibc's NAME. musl passes over a symbol whose version
// is not the default one, so its programs never reach code that needs glibc.
#define STAND_IN(name, version) __asm__(".symver own_" #name "," #name "@" version)

#endif
