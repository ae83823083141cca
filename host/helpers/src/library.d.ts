/** Loads one of the library's files. The build script defines it ahead of each helper. */
declare function library(name: string): any;
