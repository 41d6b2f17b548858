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

#[test]
fn the_page_on_the_experts_kernels_quotes_their_source() {
    let without_layout = |text: &str| String::from_iter(text.split_whitespace());
    let source = without_layout(concat!(
        include_str!("../moe/device/src/work.rs"),
        include_str!("../moe/device/src/dispatch.rs"),
        include_str!("../moe/device/src/labels.rs"),
        include_str!("../moe/device/src/combine.rs"),
    ));
    let quotes =
        include_str!("../docs/moe-kernels.md").split("```rust").skip(1).filter_map(|rest| rest.split("```").next());
    assert_eq!(quotes.clone().count(), 4);
    for quote in quotes {
        // A quote may close a block that goes on in the source.
        assert!(source.contains(without_layout(quote).trim_end_matches('}')), "the source lacks this:\n{quote}");
    }
}
