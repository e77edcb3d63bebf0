{
  description = "A shell in which pytest finds real servers, with no Docker";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/718f670e845328e9c2cecdd832835712b2cbd065"; # nixos-26.05

  outputs = { self, nixpkgs }:
    let
      systems = [ "x86_64-linux" "aarch64-linux" "x86_64-darwin" "aarch64-darwin" ];

      shell = pkgs: pkgs.mkShell {
        packages = with pkgs; [ @PYTHON@ uv @SERVERS@ ];

        SEAMKIT_PROVIDER = "native";
        SEAMKIT_BINARIES = "@BINARIES@";
        UV_PYTHON = pkgs.@PYTHON@.interpreter;
        UV_PYTHON_DOWNLOADS = "never";

        # Binary wheels expect these libraries of the system.
        shellHook = nixpkgs.lib.optionalString pkgs.stdenv.isLinux ''
          export LD_LIBRARY_PATH=${nixpkgs.lib.makeLibraryPath [ pkgs.zlib pkgs.stdenv.cc.cc.lib ]}
        '' + ''
          # The shell may be entered from any folder of the repository.
          flake=@FLAKE@ top=$PWD
          while [ -n "$top" ] && [ ! -e "$top/$flake" ]; do top=''${top%/*}; done
          root=$(dirname "$top/$flake")
          [ -e "$root/flake.nix" ] || root=$PWD

          # Apart from .venv, which may belong to another interpreter.
          export VIRTUAL_ENV=$root/.venv-nix UV_PROJECT_ENVIRONMENT=$root/.venv-nix
          uv --quiet venv --allow-existing "$VIRTUAL_ENV" &&
          export PATH=$VIRTUAL_ENV/bin:$PATH UV_PYTHON=$VIRTUAL_ENV/bin/python && (
            cd "$root" &&
            @INSTALL@
          )
        '';
      };
    in
    {
      devShells = nixpkgs.lib.genAttrs systems (system: { default = shell nixpkgs.legacyPackages.${system}; });
    };
}
