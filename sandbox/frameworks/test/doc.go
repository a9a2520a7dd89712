// Package test replays, with small C programs, the calls that real frameworks make. It needs none of them installed.
package test
