//! Follows a path through imports and re-exports.

use crate::modules::{Mention, Name, Tree, join};

/// What one segment of a path means. With `cfg`s it may mean several things.
pub struct Meaning {
    /// The item or the import that the segment names.
    pub binding: Name,
    /// Where that is defined.
    pub definition: Name,
}

/// The meanings of each of its segments, as far as they are in the tree.
pub fn meanings(tree: &Tree, mention: &Mention) -> Vec<Vec<Meaning>> {
    let mut resolver = Resolver { tree, open: Vec::new() };
    let segments = (1..=mention.path.len()).map(|length| resolver.path(&mention.module, &mention.path[..length]));
    segments.take_while(|meanings| !meanings.is_empty()).collect()
}

struct Resolver<'a> {
    tree: &'a Tree,
    /// The lookups under way, as imports may lead back to themselves.
    open: Vec<Name>,
}

impl Resolver<'_> {
    fn path(&mut self, module: &[String], path: &[String]) -> Vec<Meaning> {
        let itself = |name: &[String]| vec![Meaning { binding: name.to_vec(), definition: name.to_vec() }];
        let Some((last, before)) = path.split_last() else { return itself(module) };
        let mut found = Vec::new();
        for Meaning { definition: scope, .. } in self.path(module, before) {
            found.extend(match last.as_str() {
                "crate" => itself(&scope[..1]),
                "self" => itself(&scope),
                "super" => itself(&scope[..scope.len().max(2) - 1]),
                name => self.member(&scope, name),
            });
        }
        let is_crate = found.is_empty() && before.is_empty() && self.tree.modules.contains_key(path);
        if is_crate { itself(path) } else { found }
    }

    fn member(&mut self, scope: &[String], name: &str) -> Vec<Meaning> {
        let binding = join(scope, name);
        let Some(module) = self.tree.modules.get(scope) else { return Vec::new() };
        let mut definitions = Vec::from_iter(module.items.contains(name).then(|| binding.clone()));
        let mut found = Vec::new();
        if !self.open.contains(&binding) {
            self.open.push(binding.clone());
            let is_explicit = !definitions.is_empty() || module.imports.iter().any(|import| import.0 == name);
            for (given, path) in &module.imports {
                if given == name {
                    definitions.extend(self.path(scope, path).into_iter().map(|meaning| meaning.definition));
                } else if given == "*" && !is_explicit && path[0] != name {
                    found.extend(self.path(scope, &join(path, name)));
                }
            }
            self.open.pop();
            // An import from outside the tree ends here.
            definitions
                .extend((is_explicit && definitions.is_empty() && !self.is_crate(name)).then(|| binding.clone()));
        }
        found.extend(definitions.into_iter().map(|definition| Meaning { binding: binding.clone(), definition }));
        found
    }

    fn is_crate(&self, name: &str) -> bool {
        self.tree.modules.contains_key(&join(&[], name))
    }
}
