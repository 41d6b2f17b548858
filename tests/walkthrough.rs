//! The manual shows the files that are built and tested.

fn assert_has_each_whole(page: &str, files: &[&str]) {
    for file in files {
        assert!(page.contains(file), "the page lacks this:\n{file}");
    }
}

#[test]
fn the_walk_through_has_each_source_file_whole() {
    let files = [
        include_str!("../examples/walkthrough/build.rs"),
        include_str!("../examples/walkthrough/kernels/src/lib.rs"),
        include_str!("../examples/walkthrough/src/main.rs"),
        include_str!("../examples/walkthrough/main.py"),
    ];
    assert_has_each_whole(include_str!("../docs/walkthrough.md"), &files);
}

#[test]
fn the_page_on_own_collectives_has_both_halves_whole() {
    let files = [
        include_str!("../examples/clipped-mean/kernels/src/lib.rs"),
        include_str!("../examples/clipped-mean/src/lib.rs"),
    ];
    assert_has_each_whole(include_str!("../docs/own-collectives.md"), &files);
}
