//! What [`kernel!`](crate::kernel) makes of a generic kernel.

/// It first sorts the generic parameters into their declarations, their names, and what binds each to an argument.
#[doc(hidden)]
#[macro_export]
macro_rules! generic_kernel {
    (@sort [[const $name:ident: $type:path] $($rest:tt)*] [$($declared:tt)*] [$($names:tt)*] [$($kinds:tt)*] $kernel:tt) => {
        $crate::generic_kernel! {
            @sort [$($rest)*] [$($declared)* const $name: $type,] [$($names)* $name,] [$($kinds)* [$name: $type]] $kernel
        }
    };
    (@sort [[$name:ident $(: $bound:path)?] $($rest:tt)*] [$($declared:tt)*] [$($names:tt)*] [$($kinds:tt)*] $kernel:tt) => {
        $crate::generic_kernel! {
            @sort [$($rest)*] [$($declared)* $name $(: $bound)?,] [$($names)* $name,] [$($kinds)* [$name]] $kernel
        }
    };
    (@sort [] [$($declared:tt)*] $names:tt $kinds:tt {
        $name:ident [$($doc:expr),*] [$($instance:tt)*] $threads:tt [$visibility:vis] $parameters:tt $result:tt
        [$($bounds:tt)*] $body:block
    }) => {
        #[cfg(target_arch = "nvptx64")]
        const _: () = {
            $crate::generic_kernel!(@body [$($declared)*] $parameters $result [$($bounds)*] $body);
            $($crate::generic_kernel!(@entry $name $instance $names $kinds $threads $parameters $result);)*
        };

        #[cfg(not(target_arch = "nvptx64"))]
        $crate::if_guest! {
            const _: () = {
                $crate::generic_kernel!(@body [$($declared)*] $parameters $result [$($bounds)*] $body);
                $($crate::generic_kernel!(@entry $name $instance $names $kinds $threads $parameters $result);)*
            };
        }

        $(#[doc = $doc])*
        #[cfg(not(target_arch = "nvptx64"))]
        $visibility fn $name<$($declared)*>() -> $crate::generic_kernel!(@type $parameters) where $($bounds)* {
            $crate::generic_kernel!(@body [$($declared)*] $parameters $result [$($bounds)*] $body);
            let instances = [$((
                $crate::generic_kernel!(@identity $instance),
                $crate::generic_kernel!(@name $name $instance),
            )),*];
            let own = $crate::generic_kernel!(@identity $names);
            let entry = instances.into_iter().find(|instance| instance.0 == own).map(|instance| instance.1);
            $crate::generic_kernel!(@declare entry.unwrap_or(stringify!($name)), $names $threads $parameters)
                .with_entry(entry.is_some())
        }
    };

    (@body [$($declared:tt)*] $parameters:tt [$($result:ty)?] [$($bounds:tt)*] $body:block) => {
        #[cfg_attr(target_arch = "nvptx64", inline(always))]
        unsafe fn symfuse_generic_body<$($declared)*> $parameters $(-> $result)? where $($bounds)* $body
    };
    (@type ($comm:ident: $comm_type:ty $(, $parameter:ident: $type:ty)* $(,)?)) => { $crate::Kernel<($($type,)*)> };
    (@declare $entry:expr, [$($names:tt)*] [$($threads:expr)?] ($comm:ident: $comm_type:ty $(, $parameter:ident: $type:ty)* $(,)?)) => {
        $crate::cpu_kernel!($entry, [$($threads)?], symfuse_generic_body::<$($names)*>, $comm $(, $parameter)*)
    };

    (@identity ($($argument:tt),+ $(,)?)) => { ::core::any::type_name_of_val(&symfuse_generic_body::<$($argument),+>) };
    (@identity [$($names:tt)*]) => { $crate::generic_kernel!(@identity ($($names)*)) };
    (@identity $argument:tt) => { $crate::generic_kernel!(@identity ($argument)) };

    (@name $name:ident ($($argument:tt),+ $(,)?)) => { concat!(stringify!($name) $(, "_", stringify!($argument))+) };
    (@name $name:ident $argument:tt) => { $crate::generic_kernel!(@name $name ($argument)) };

    (
        @entry $name:ident ($($argument:tt),+ $(,)?) [$($names:tt)*] [$($kind:tt)+] [$($threads:expr)?]
        ($comm:ident: $comm_type:ty $(, $parameter:ident: $type:ty)* $(,)?) [$($result:ty)?]
    ) => {
        const _: () = {
            $($crate::generic_kernel!(@bind $kind $argument);)+
            $crate::kernel! {
                entry = $crate::generic_kernel!(@name $name ($($argument),+));
                $(#[max_threads($threads)])?
                unsafe fn $name($comm: $comm_type $(, $parameter: $type)*) $(-> $result)? {
                    // SAFETY: whoever launches the kernel keeps its contract.
                    unsafe { symfuse_generic_body::<$($names)*>($comm $(, $parameter)*) }
                }
            }
        };
    };
    (@entry $name:ident $argument:tt $($rest:tt)*) => { $crate::generic_kernel!(@entry $name ($argument) $($rest)*); };

    (@bind [$name:ident: $type:path] $value:tt) => { const $name: $type = $value; };
    (@bind [$name:ident] $type:tt) => { type $name = $type; };
}
