//! The walk-through shows the files that are built and tested.

#[test]
fn the_page_has_each_source_file_whole() {
    let page = include_str!("../docs/walkthrough.md");
    for file in [
        include_str!("../examples/walkthrough/build.rs"),
        include_str!("../examples/walkthrough/kernels/src/lib.rs"),
        include_str!("../examples/walkthrough/src/main.rs"),
    ] {
        assert!(page.contains(file), "docs/walkthrough.md lacks this:\n{file}");
    }
}
