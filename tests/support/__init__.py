"""What the tests and the benchmarks share: hosts, processes, the library's log and C suites."""
