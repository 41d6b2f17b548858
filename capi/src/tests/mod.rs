mod calls;
mod header;
