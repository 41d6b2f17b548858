//! What the layers forbid.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::modules::{Mention, Name, Tree, join};
use crate::packages::{self, Package};
use crate::resolve::{Meaning, meanings};

/// In a folder or a file, one `*` stands for any text.
pub struct Layers {
    /// The folders of all packages, lowest first. A package depends only on those of lower rows.
    pub packages: &'static [&'static [&'static str]],
    /// A crate's top-level modules, lowest first. In all libraries and customers, sibling modules form no cycle.
    pub modules: &'static [(&'static str, &'static [&'static str])],
    /// The crates whose `abi` and hidden items are not for customers.
    pub core: &'static [&'static str],
    /// The files that may do only what a user's crate can.
    pub customers: &'static [&'static str],
    pub boundary: Boundary,
}

/// The rest of the crate does not name the children `behind` of `module`, but for the files `crossed_by`.
pub struct Boundary {
    pub module: &'static str,
    pub behind: &'static [&'static str],
    pub crossed_by: &'static [&'static str],
}

impl Layers {
    /// A line for each import that goes against the layers.
    pub fn breaches(&self, root: &Path) -> Vec<String> {
        let root = &root.canonicalize().unwrap();
        let packages = packages::all(root);
        let mut breaches = Vec::from_iter(packages.iter().flat_map(|package| self.upward_dependencies(package)));

        let mut tree = Tree::default();
        for (library, file) in packages.into_iter().flat_map(|package| package.crates) {
            if let Some(name) = library.or(matches(self.customers, &file).then(|| file.clone())) {
                tree.add_crate(root, name, file.into());
            }
        }
        breaches.extend(tree.modules.keys().filter_map(|module| self.undeclared(module)));

        let mut problems = Vec::new();
        let mut imports = BTreeMap::new();
        for mention in &tree.mentions {
            let meanings = meanings(&tree, mention);
            problems.extend(self.hidden_item(&tree, mention, &meanings).map(|problem| (mention, problem)));
            for Meaning { definition, .. } in meanings.iter().flatten() {
                problems.extend(self.crossing(mention, definition).map(|problem| (mention, problem)));
            }
            for Meaning { definition, .. } in meanings.last().into_iter().flatten() {
                if let Some(pair) = siblings(&tree, &mention.module, definition) {
                    problems.extend(self.upward_import(&pair).map(|problem| (mention, problem)));
                    imports.entry(pair).or_insert(mention);
                }
            }
        }
        for ([from, to], mention) in &imports {
            if reached(to, imports.keys()).contains(from) {
                problems.push((mention, format!("{} and {} are in a cycle", from.join("::"), to.join("::"))));
            }
        }

        // A file's first mention is its import, which the others follow from.
        let mut seen = BTreeSet::new();
        for (Mention { file, line, path, .. }, problem) in problems {
            if seen.insert((file, problem.clone())) {
                breaches.push(format!("{}:{line}: `{}`: {problem}", file.display(), path.join("::")));
            }
        }
        breaches
    }

    fn upward_dependencies(&self, Package { folder, dependencies, .. }: &Package) -> Vec<String> {
        let row = |folder: &str| self.packages.iter().position(|row| matches(row, folder));
        if row(folder).is_none() {
            return vec![format!("{folder}/Cargo.toml: the package is in no layer")];
        }
        let upward = dependencies.iter().filter(|dependency| row(dependency) >= row(folder));
        upward.map(|dependency| format!("{folder}/Cargo.toml: `{dependency}` is not below it")).collect()
    }

    /// For a top-level module of a crate that has an order, its place there.
    fn place(&self, module: &[String]) -> Option<Option<usize>> {
        let [owner, name] = module else { return None };
        let (_, order) = self.modules.iter().find(|entry| entry.0 == owner)?;
        Some(order.iter().position(|declared| declared == name))
    }

    fn undeclared(&self, module: &[String]) -> Option<String> {
        self.place(module)?.is_none().then(|| format!("{}: the module is in no layer", module.join("::")))
    }

    fn upward_import(&self, [from, to]: &[Name; 2]) -> Option<String> {
        (self.place(to)?? > self.place(from)??).then(|| format!("{} is above {}", to[1], from[1]))
    }

    fn hidden_item(&self, tree: &Tree, mention: &Mention, meanings: &[Vec<Meaning>]) -> Option<String> {
        if !matches(self.customers, mention.file.to_str()?) {
            return None;
        }
        // Without types, a member is known by its spelling alone.
        let member = mention.path[mention.path.len().saturating_sub(2)..].join("::");
        let members =
            self.core.iter().filter(|_| member.contains(['.', ':'])).map(|&owner| join(&[owner.into()], &member));
        let is_hidden = |name: &Name| tree.hidden.contains(name);
        let is_closed = |Meaning { binding, definition }: &&Meaning| {
            let is_core = self.core.contains(&binding[0].as_str());
            is_core && (binding.last().is_some_and(|last| last == "abi") || is_hidden(binding) || is_hidden(definition))
        };
        let name = meanings.iter().flatten().find(is_closed).map(|meaning| meaning.binding.clone());
        Some(format!("{} is not public", name.or(members.into_iter().find(is_hidden))?.join("::")))
    }

    fn crossing(&self, mention: &Mention, definition: &[String]) -> Option<String> {
        let Boundary { module, behind, crossed_by } = self.boundary;
        let (child, parent) = definition.split_last()?;
        let is_behind = parent.join("::") == module && behind.contains(&child.as_str());
        let is_outside = is_behind && mention.module[0] == parent[0] && !mention.module.starts_with(parent);
        (is_outside && !matches(crossed_by, mention.file.to_str()?)).then(|| format!("only {module} may name {child}"))
    }
}

fn matches(patterns: &[&str], path: &str) -> bool {
    patterns.iter().any(|&pattern| match pattern.split_once('*') {
        Some((start, end)) => path.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => path == pattern,
    })
}

/// The two sibling modules that hold `from` and `to`, unless one holds the other or they are of different crates.
fn siblings(tree: &Tree, from: &[String], to: &[String]) -> Option<[Name; 2]> {
    let depth = from.iter().zip(to).position(|(from, to)| from != to).filter(|&depth| depth > 0)?;
    tree.modules.contains_key(&to[..=depth]).then(|| [from, to].map(|module| module[..=depth].to_vec()))
}

fn reached<'a>(start: &'a Name, imports: impl Iterator<Item = &'a [Name; 2]> + Clone) -> BTreeSet<&'a Name> {
    let (mut reached, mut next) = (BTreeSet::new(), vec![start]);
    while let Some(module) = next.pop() {
        if reached.insert(module) {
            next.extend(imports.clone().filter(|[from, _]| from == module).map(|[_, to]| to));
        }
    }
    reached
}
