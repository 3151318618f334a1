fn main() {
    // `cargo fuzz` sets it too, but `cargo clippy` does not.
    println!("cargo::rustc-cfg=fuzzing");
    println!("cargo::rerun-if-changed=build.rs");
}
